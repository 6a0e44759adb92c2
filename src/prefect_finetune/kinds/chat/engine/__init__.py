"""Causal language models that answer a conversation."""
