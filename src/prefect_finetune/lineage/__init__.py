"""What the store knows about its artifacts: where each came from, which is best, and which are not needed."""
