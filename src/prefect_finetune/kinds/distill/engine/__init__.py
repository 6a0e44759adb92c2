"""On-policy distillation of a causal language model."""
