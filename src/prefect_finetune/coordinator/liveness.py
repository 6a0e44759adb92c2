"""Signs of life of a run's coordinator, and what `up` does once they have stopped.

Prefect hears of a run's death only from the worker that started it, and only if the server is there to be told. Its
own heartbeats are a setting of each machine, so a watcher could not know how long to wait for one.
"""

import contextvars
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter, WorkPoolFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.runtime import flow_run
from prefect.states import Cancelled, Crashed

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.nodes.orphans import end_orphan, open_attempts
from prefect_finetune.report.events import emit
from prefect_finetune.targets.base import LOCAL_POOL

LOOK_SECONDS = 5
_LABEL = "prefect-finetune.heartbeat"
_BEAT_SECONDS = 10
_SILENCE_SECONDS = 60
_START_SECONDS = 300
"""From a worker's claim on a run to that run's first heartbeat."""


@contextmanager
def sending_heartbeats() -> Iterator[None]:
    """Keep changing a label of this flow run."""
    run_id = UUID(flow_run.id)
    ended = threading.Event()

    def beat() -> None:
        with get_client(sync_client=True) as client:
            while not ended.is_set():
                with suppress(httpx.HTTPError):
                    client.update_flow_run_labels(run_id, {_LABEL: datetime.now(UTC).isoformat(timespec="seconds")})
                ended.wait(_BEAT_SECONDS)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[beat], daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(timeout=5)


def announce_failure(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    """A hook of every flow, so that a refused parameter and a crash are announced too."""
    payload = {"run": flow_run.name, "message": state.message, "tag": flow_run.parameters.get("promote")}
    emit("run.failed", "run", flow_run.id, payload, flow_run.name)


class _Silences:
    """Counted in looks that found nothing new, so neither clocks, nor sleep, nor an outage matter."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[Hashable, object], float] = {}

    def after_look(self, beats: dict[Any, Any]) -> dict[Any, float]:
        """Return how long each has had its present beat."""
        self._seconds = {beat: self._seconds.get(beat, -LOOK_SECONDS) + LOOK_SECONDS for beat in beats.items()}
        return {name: seconds for (name, _), seconds in self._seconds.items()}


class Reaper:
    """Each of its methods is to be called every `LOOK_SECONDS`."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._runs = _Silences()
        self._claims = _Silences()
        self._attempts = _Silences()

    def end_dead_runs(self) -> None:
        under_way = FlowRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING", "CANCELLING"]}}})
        with get_client(sync_client=True) as client:
            runs = [run for run in client.read_flow_runs(flow_run_filter=under_way) if _LABEL in run.labels]
            silences = self._runs.after_look({run.id: run.labels[_LABEL] for run in runs})
            dead = [run for run in runs if silences[run.id] >= _SILENCE_SECONDS]
            for run in [*dead, *self._never_started(client)]:
                _end(client, run)
                self._tell(f"The run {run.name} has ended: its process is gone.")

    def _never_started(self, client: SyncPrefectClient) -> list[FlowRun]:
        """Return the runs whose worker was killed between claiming and starting them."""
        pending = FlowRunFilter.model_validate({"state": {"type": {"any_": ["PENDING"]}}})
        pool = WorkPoolFilter.model_validate({"name": {"any_": [LOCAL_POOL]}})
        runs = client.read_flow_runs(flow_run_filter=pending, work_pool_filter=pool)
        waits = self._claims.after_look({run.id: run.state_id for run in runs})
        return [run for run in runs if waits[run.id] >= _START_SECONDS]

    def end_orphans(self, store: FinetuneStore) -> None:
        attempts = open_attempts(store.opened)
        silences = self._attempts.after_look({token: orders.beat for token, orders in attempts.items()})
        for token, orders in attempts.items():
            if silences[token] > orders.silence_seconds:
                end_orphan(token, orders, store, self._tell)


def _end(client: SyncPrefectClient, run: FlowRun) -> None:
    message = "Its process, or the server, was killed. Run it again to resume from its last checkpoint."
    running = TaskRunFilter.model_validate(
        {"state": {"type": {"any_": ["RUNNING"]}}, "flow_run_id": {"any_": [run.id]}}
    )
    for task in client.read_task_runs(task_run_filter=running):
        client.set_task_run_state(task.id, Crashed(message=message), force=True)
    if run.state_type == StateType.CANCELLING:
        client.set_flow_run_state(run.id, Cancelled(message=message), force=True)
        return
    client.set_flow_run_state(run.id, Crashed(message=message), force=True)
    announce_failure(None, run, Crashed(message=message))
