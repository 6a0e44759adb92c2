"""The same arithmetic in less time and memory. No model is rewritten, and none of this is exported with one."""
