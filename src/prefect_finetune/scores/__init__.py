"""How sure a score is, and whether one model is better than another, from what each gave for every row."""
