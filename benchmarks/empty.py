"""A flow that does nothing, to measure Prefect itself."""

from prefect import flow


@flow
def empty() -> None:
    pass
