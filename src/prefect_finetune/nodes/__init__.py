"""A run's attempts, and the nodes that each runs its jobs on. It knows the `Target` protocol and no target."""
