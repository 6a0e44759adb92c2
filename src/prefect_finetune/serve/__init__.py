"""A stored model behind HTTP."""
