"""Targets whose nodes are containers, which one of Prefect's stock workers starts for a run on their work pool.

That flow run stands for its container in the UI and in the pool's limits. No flow runs in it.
"""

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, ClassVar, cast

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterIdempotencyKey
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Completed, Crashed, Running
from pydantic import Field

from prefect_finetune import errors
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import FinetuneError, MachineLost, TargetError
from prefect_finetune.spec.plans import Finding
from prefect_finetune.targets.allocation import Allocation, Request, Status
from prefect_finetune.targets.base import RemoteTarget, finding

JOB_FLOW = "finetune-job"
_SUBMISSION_SECONDS = 15
"""For a worker that has claimed a run to be seen starting its container."""


class Container(ABC):
    """One node, as its infrastructure has it."""

    @abstractmethod
    def status(self, run: FlowRun) -> Status | None:
        """Return where it stands, or None if there is no container yet."""

    @abstractmethod
    def stop(self, run: FlowRun) -> None:
        """Ask it to stop, if there is one."""

    def start_error(self, message: str) -> FinetuneError:
        """Return the error behind a worker's report that it could not start the container."""
        return TargetError(f"The worker could not start the job: {message}")


class PoolTarget(RemoteTarget, ABC):
    worker_type: ClassVar[str]

    image: str = Field(description="Jobs run in this image, which must have this version of prefect-finetune.")
    shared_memory_mib: int = Field(default=8192, ge=64, description="A container gets this many MiB of /dev/shm.")
    work_pool: str | None = Field(
        default=None,
        description="Jobs go through this work pool. The default is finetune- followed by the target's name.",
    )

    @property
    def pool(self) -> str:
        return self.work_pool or f"finetune-{self.name}"

    @abstractmethod
    def job_template(self) -> dict[str, Any]: ...

    def updated_template(self, template: dict[str, Any]) -> dict[str, Any] | None:
        """Return an existing pool's template with what this version needs, or None if it cannot run these jobs."""
        return template

    @abstractmethod
    def job_variables(self, request: Request, node: int, store: FinetuneStore) -> dict[str, Any]:
        """All that a container needs of its infrastructure, so that an edit to this block applies to the next run."""

    @abstractmethod
    def container(self, request: Request, node: int, store: FinetuneStore) -> Container: ...

    def worker_environment(self) -> dict[str, str]:
        return {}

    def start(self, request: Request, store: FinetuneStore) -> Allocation:
        allocation = PoolAllocation(self, request, store)
        allocation.submit(request)
        return allocation

    def find(self, request: Request, store: FinetuneStore) -> Allocation:
        return PoolAllocation(self, request, store)

    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        return [finding("worker", self.live_workers)]


class PoolAllocation(Allocation):
    def __init__(self, target: PoolTarget, request: Request, store: FinetuneStore) -> None:
        self._target = target
        self._store = store
        self._containers = {
            request.node_token(node): target.container(request, node, store) for node in range(request.compute.nodes)
        }
        self._runs: dict[str, FlowRun] = {}
        self._failures: dict[str, FinetuneError] = {}
        self._ended: set[str] = set()
        self._submitted_at = time.monotonic()
        self._released_at: float | None = None

    def submit(self, request: Request) -> None:
        self._submitted_at = time.monotonic()
        name = self._target.name
        for node, token in enumerate(self._containers):
            variables = self._target.job_variables(request, node, self._store)
            variables["command"] = f"python {request.node_command(f'--node={node}')}"
            try:
                run = run_deployment(
                    f"{JOB_FLOW}/{name}",
                    job_variables=variables,
                    flow_run_name=f"{request.name}-node-{node + 1}" if node else request.name,
                    idempotency_key=token,
                    timeout=0,
                )
            except ObjectNotFound:
                raise TargetError(f'Target "{name}" has no work pool yet. Run `prefect-finetune up`.') from None
            self._runs[token] = cast(FlowRun, run)

    def _read_runs(self) -> None:
        """While the API is away, the containers can still be asked."""
        own = FlowRunFilter(idempotency_key=FlowRunFilterIdempotencyKey(any_=list(self._containers)))
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            found = {str(run.idempotency_key): run for run in client.read_flow_runs(flow_run_filter=own)}
            for token in self._runs.keys() - found.keys():
                self._runs[token].state = Cancelled(message="The flow run was deleted.")
            self._runs |= found

    def status(self) -> Status:
        self._read_runs()
        statuses = {token: self._status_of(token, run) for token, run in self._runs.items()}
        self._failures |= {token: status.error for token, status in statuses.items() if status.error}
        return _as_one(list(statuses.values()))

    def _status_of(self, token: str, run: FlowRun) -> Status:
        state = _state_of(run)
        container = self._containers[token]
        if state.type in (StateType.CANCELLING, StateType.CANCELLED):
            return Status("placed" if run.infrastructure_pid else "stopped", errors.Cancelled.by_a_person())
        if state.is_scheduled():
            return self._queued()
        status = container.status(run)
        if status is None and state.is_final():
            return Status("stopped", container.start_error((state.message or "it gave no reason.").strip()))
        if status and status.state == "placed" and run.infrastructure_pid and state.is_pending():
            _set_state(run, Running())
        return status or Status("waiting")

    def _queued(self) -> Status:
        """A live worker with a full queue is worth waiting for."""
        if time.monotonic() - self._submitted_at > self._target.silence_seconds:
            try:
                with suppress(httpx.HTTPError):
                    self._target.live_workers()
            except TargetError as error:
                return Status("queued", error)
        return Status("queued")

    def release(self) -> bool:
        self._released_at = self._released_at or time.monotonic()
        self._read_runs()
        for token, run in self._runs.items():
            if token not in self._ended and self._end(self._containers[token], run, self._released_at):
                self._ended.add(token)
                self._close(token, run)
        return self._ended == self._runs.keys()

    @staticmethod
    def _end(container: Container, run: FlowRun, released_at: float) -> bool:
        if not run.infrastructure_pid and _withdraw(run):
            return True
        container.stop(run)
        if status := container.status(run):
            return status.state == "stopped"
        return _state_of(run).is_crashed() or time.monotonic() - released_at > _SUBMISSION_SECONDS

    def _close(self, token: str, run: FlowRun) -> None:
        state = _state_of(run)
        failure = self._failures.get(token)
        if state.is_final():
            return
        if failure and not isinstance(failure, errors.Cancelled) and not state.is_scheduled():
            _set_state(run, Crashed(message=str(failure)))
        elif state.is_running() and not failure:
            _set_state(run, Completed(message="Its coordinator has given the container back."))
        else:
            _set_state(run, Cancelled(message=str(failure or "Its coordinator no longer needs it.")))


def _state_of(run: FlowRun) -> State[Any]:
    return cast("State[Any]", run.state)


def _set_state(run: FlowRun, state: State[Any]) -> None:
    with suppress(httpx.HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
        client.set_flow_run_state(run.id, state, force=True)


def _withdraw(run: FlowRun) -> bool:
    """Keep the workers from claiming a run, and say whether that was in time."""
    try:
        with get_client(sync_client=True) as client:
            if _state_of(run).is_scheduled():
                client.set_flow_run_state(run.id, Cancelled(), force=True)
            return not any(state.is_pending() for state in client.read_flow_run_states(run.id))
    except ObjectNotFound:
        return False
    except httpx.HTTPError as error:
        raise TargetError(f"The Prefect API is out of reach ({error}).") from None


def _as_one(statuses: list[Status]) -> Status:
    """Return the status of the container that has most to say. One may be lost only because another has failed."""
    troubled = [status for status in statuses if status.error]
    if troubled:
        return min(troubled, key=lambda status: (isinstance(status.error, MachineLost), status.state != "stopped"))
    return min(statuses, key=lambda status: ("queued", "waiting", "placed", "stopped").index(status.state))
