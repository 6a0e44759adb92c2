"""Prefect flows: one per deployment, and the job that runs on a target's machine."""
