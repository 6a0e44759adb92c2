"""Networks that give each word a tag."""
