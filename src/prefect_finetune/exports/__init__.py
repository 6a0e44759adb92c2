"""What surrounds a conversion: its tools, its rows, and the decision on its score. The engine does the converting."""
