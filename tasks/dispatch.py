"""Sending an order to a target's work pool, and following it to its end."""

import time
from typing import cast

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId, ArtifactFilterType
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.sorting import ArtifactSort
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling

from prefect_finetune.blocks.documents import name_of
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.blocks.targets import RemoteTarget
from prefect_finetune.errors import TargetError, from_kind
from prefect_finetune.spec.orders import Order, Results
from prefect_finetune.tasks.monitor import Monitor, say

JOB_FLOW = "finetune-job"
_POLL_SECONDS = 0.5


def dispatch(order: Order, target: RemoteTarget, store: FinetuneStore) -> Results:
    try:
        child = cast(
            FlowRun,
            run_deployment(
                f"{JOB_FLOW}/{target.name}",
                parameters={"order": order.model_dump(mode="json"), "store": name_of(store)},
                job_variables=target.job_variables(order.execution.compute, store),
                flow_run_name=f"{order.execution.flow_run}-job",
                timeout=0,
            ),
        )
    except ObjectNotFound:
        raise TargetError(f'Target "{target.name}" has no work pool yet. Run `prefect-finetune up`.') from None
    say(f"Sent to the work pool {target.pool} as the flow run {child.name}.")
    with get_client(sync_client=True) as client:
        try:
            state = _follow(client, child, target)
        except BaseException:
            client.set_flow_run_state(child.id, Cancelling(message="Its coordinator stopped."))
            raise
    if state.is_completed():
        return Results.model_validate(state.result())
    raise from_kind(str(state.name), f"{child.name} ended as {state.name}: {state.message}")


def _follow(client: SyncPrefectClient, child: FlowRun, target: RemoteTarget) -> State[object]:
    progress = ArtifactFilter(
        flow_run_id=ArtifactFilterFlowRunId(any_=[child.id]), type=ArtifactFilterType(any_=["progress"])
    )
    with Monitor(target.name) as monitor:
        while True:
            state = client.read_flow_run(child.id).state
            for artifact in client.read_artifacts(artifact_filter=progress, sort=ArtifactSort.CREATED_DESC, limit=1):
                monitor.show(cast(float, artifact.data) / 100, artifact.description or "")
            if state and state.is_final():
                return state
            time.sleep(_POLL_SECONDS)
