"""Models that give a text a class, a set of classes or a number."""
