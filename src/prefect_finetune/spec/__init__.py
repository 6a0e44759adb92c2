"""Plain descriptions of what to do and what came of it. They travel as JSON and load no heavy library."""
