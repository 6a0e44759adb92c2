"""What flows share: their forms, preparing a run, approving its plan, a sweep's trials, and signs of life."""
