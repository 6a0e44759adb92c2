"""How much memory a job needs, and how to fit it onto a machine. Plans and the engine share these answers."""
