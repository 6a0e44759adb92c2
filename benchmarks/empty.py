"""Flows that do nothing, to measure Prefect itself."""

from prefect import flow
from prefect.deployments import run_deployment


@flow
def empty() -> None:
    pass


@flow
def parent() -> None:
    run_deployment("empty/empty", poll_interval=0.5)
