"""Running an engine job from inside a task."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.models import on_this_machine
from prefect_finetune.errors import FinetuneError, Interrupted, LimitReached
from prefect_finetune.launch import run_engine
from prefect_finetune.launch.engine import LONE_JOBS, Listen, ReasonToStop
from prefect_finetune.launch.fallback import run_within_memory
from prefect_finetune.launch.hardware import asked_hardware, on_this_node
from prefect_finetune.launch.node_group import NodeGroup
from prefect_finetune.report.progress import Monitor, trial_context
from prefect_finetune.spec.jobs import Execution, Hardware, Job, Key
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.store import Artifact
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.tasks.base import STOPS, find_or_make
from prefect_finetune.work import ModelWork

node_group: ContextVar[NodeGroup | None] = ContextVar("node_group", default=None)
"""The nodes that do this flow run's engine jobs, if this machine alone does not."""


def hardware_for(execution: Execution) -> Hardware:
    hardware = asked_hardware(execution.compute, execution.emulate_gpus, execution.sharding)
    hardware = hardware.model_copy(update={"save_seconds": execution.save_seconds})
    return hardware if node_group.get() else on_this_node(hardware)


def launch(
    job: Job, listen: Listen, reason: ReasonToStop, store: FinetuneStore, stop_at: float | None
) -> dict[str, Any]:
    """Run the engine once, on this machine or on the node group."""

    def reason_to_stop() -> FinetuneError | None:
        if stop_at is not None and time.time() >= stop_at:
            return LimitReached("The run has used up its time.")
        return reason() or trial_context.get().reason_to_stop

    if (nodes := node_group.get()) and job.kind not in LONE_JOBS:
        return nodes.run(job, listen, reason_to_stop)
    return run_engine(job, listen, store.access.to_environment() | trial_context.get().environment, reason_to_stop)


def run_job(
    title: str, job: Job, store: FinetuneStore, lock_lost: threading.Event | None = None, stop_at: float | None = None
) -> dict[str, Any]:
    def taken_over() -> Interrupted | None:
        if lock_lost and lock_lost.is_set():
            return Interrupted("Another run took this work over while the store was out of reach. Run again.")
        return None

    with Monitor(title) as monitor:
        return run_within_memory(job, monitor, partial(launch, reason=taken_over, store=store, stop_at=stop_at))


def run_work(
    title: str, work: ModelWork, model: ModelSource, store: FinetuneStore, lock_lost: threading.Event
) -> dict[str, Any]:
    hardware, model = hardware_for(work.execution), on_this_machine(model, hub_token())
    job = work.engine_job(store.opened, hardware=hardware, model=model)
    try:
        return run_job(title, job, store, lock_lost, work.execution.stop_at)
    except STOPS as stop:
        if step := Checkpoints(store.opened, work.own_key).newest_step():
            stop.add_note(f"Step {step:,} is saved, and the same parameters resume from it.")
        raise


def run_unless_cached(
    title: str,
    work: ModelWork,
    store: FinetuneStore,
    explain_hit: Callable[[Artifact], str],
    ready_model: Callable[[ModelSource], ModelSource] = lambda model: model,
) -> tuple[Artifact, bool, dict[str, Any]]:
    """Return the artifact of the work's first job, whether it was cached, and what the engine said if it ran."""
    execution, result = work.execution, dict[str, Any]()

    def make(_: Key, lock_lost: threading.Event) -> Artifact:
        result.update(run_work(title, work, ready_model(work.model), store, lock_lost))
        return store.opened.load(result["path"])

    return *find_or_make(store.opened, work.key, make, explain_hit, execution), result
