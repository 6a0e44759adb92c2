"""What a Prefect server needs for these flows: blocks, work pools and deployments."""
