"""Whole deployments, run in this process. Inside a flow they are subflows."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from prefect.context import FlowRunContext

from prefect_finetune.client.server import prefect_api
from prefect_finetune.coordinator import form_flow
from prefect_finetune.deployments.catalog import with_parameters
from prefect_finetune.report.sweep import SweepResult


def _server() -> AbstractContextManager[None]:
    return nullcontext() if FlowRunContext.get() else prefect_api()


def run(name: str, /, **parameters: Any) -> dict[str, Any]:
    """Run a deployment or a parameter file, and return what `prefect-finetune run NAME --json` prints."""
    flow, values = with_parameters(name, parameters)
    with _server():
        return dict(flow(**values))


def plan(name: str, /, **parameters: Any) -> dict[str, Any]:
    """Return a run's checks, cache hits, machines and estimated cost. Nothing is trained or rented."""
    flow, values = with_parameters(name, parameters)
    with _server():
        return form_flow.plan(flow, values)


def sweep(deployment: str, grid: dict[str, list[Any]] | None = None, **parameters: Any) -> SweepResult:
    """Train every combination in `grid`, and rank the models. The result's `best` is the winner's id."""
    return SweepResult.model_validate(run("sweep/grid", deployment=deployment, grid=grid, **parameters))
