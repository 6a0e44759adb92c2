"""Networks that give a text one vector, as sentence-transformers runs them."""
