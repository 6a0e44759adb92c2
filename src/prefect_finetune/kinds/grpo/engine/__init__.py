"""Group relative policy optimisation (GRPO) of a causal language model."""
