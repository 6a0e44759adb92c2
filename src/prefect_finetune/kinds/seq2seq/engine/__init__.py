"""Encoder-decoder models that write a target for a source."""
