"""What each kind of work pool needs to run a job with GPUs."""
