"""Direct preference optimisation (DPO) of a causal language model."""
