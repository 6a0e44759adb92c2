"""Where datasets and models come from: pinning them to their content, and reading them."""
