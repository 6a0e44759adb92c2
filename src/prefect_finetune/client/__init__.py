"""What the command and the Python API both do outside a flow run."""
