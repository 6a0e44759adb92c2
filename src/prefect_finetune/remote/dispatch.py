"""One attempt on a remote target: send the work to its pool, follow it, and see that it ends."""

import itertools
import logging
import math
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId, ArtifactFilterType
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import ArtifactSort
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound

from prefect_finetune.blocks.documents import name_of
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import (
    Cancelled,
    FinetuneError,
    Interrupted,
    LimitReached,
    MachineLost,
    NoCapacity,
    TargetError,
    from_kind,
)
from prefect_finetune.formatting import describe_seconds
from prefect_finetune.remote.child_run import POLL_SECONDS, ChildRun
from prefect_finetune.report.progress import Monitor, log, trial_context
from prefect_finetune.spec.jobs import Channel
from prefect_finetune.spec.plans import Offer
from prefect_finetune.store.heartbeat import Heartbeat
from prefect_finetune.targets.base import RemoteTarget
from prefect_finetune.work import Results, Work

JOB_FLOW = "finetune-job"
_CANCELLED = (StateType.CANCELLING, StateType.CANCELLED)
_CANCELLED_MESSAGE = "The run was cancelled. Run it again to resume from its last checkpoint."
# What matters less is asked less often, to stay within Prefect Cloud's rate limits.
_POLLS_PER_ROUND = 3


def node_token(token: str, node: int) -> str:
    return f"{token}-{node}" if node else token


class Dispatch:
    def __init__(
        self,
        client: SyncPrefectClient,
        target: RemoteTarget,
        store: FinetuneStore,
        folder: str,
        allowed: float | None,
        patience: float = math.inf,
    ) -> None:
        self.client = client
        self.target = target
        self.store = store
        self.channel = Channel(
            folder=folder,
            token=uuid.uuid4().hex,
            silence_seconds=target.silence_seconds,
            seconds_allowed=allowed,
            worker_starts_nodes=target.worker_starts_nodes,
            store_only=target.is_store_only,
        )
        self.heartbeat = Heartbeat(store.opened, self.channel, "coordinator")
        self.children: list[ChildRun] = []
        """The job, and then the flow runs that are only its other nodes."""
        self._patience = patience
        self._detail = ""
        self._api_is_down = False
        self._activity, self._active_at = None, time.monotonic()

    @property
    def child(self) -> ChildRun | None:
        return next(iter(self.children), None)

    def run(self, work: Work, offer: Offer, number: int) -> Results:
        self.heartbeat.record = {"target": self.target.name, "run": work.execution.run_id}
        self.heartbeat.beat()
        with self.heartbeat, self._reserved(work, offer) as offer:
            try:
                for node in range(1 if self.target.worker_starts_nodes else work.execution.compute.nodes):
                    handle = self.target.job(node_token(self.channel.token, node), self.store)
                    self.children.append(ChildRun(self.client, self._submit(work, offer, number, node), handle))
                    child, *peers = self.children
                    self.heartbeat.record |= {"child": str(child.run.id), "peers": [str(peer.run.id) for peer in peers]}
                log(f"Attempt {number}: {offer.name}, as the flow run {child.run.name} on {self.target.pool}.")
                error = self._outcome(child, work.execution.run_id)
            except BaseException as stop:
                self._end(stop if isinstance(stop, FinetuneError) else Cancelled("Its coordinator was stopped."))
                raise
            try:
                self._end(error)
            except BaseException as stop:
                # A cancel comes as a state and as a signal, so the signal may land in the ending itself.
                if not isinstance(stop, FinetuneError):
                    self._end(Cancelled("Its coordinator was stopped."))
                raise
        for folder in (self.channel.folder, self.channel.nodes.folder):
            self.store.opened.backend.delete(folder)
        if error and (isinstance(error, Cancelled) or not child.completed):
            raise error
        return Results.model_validate(child.state.result())

    @contextmanager
    def _reserved(self, work: Work, offer: Offer) -> Iterator[Offer]:
        for tries in itertools.count():
            if reserved := self.target.reserve(offer, work.execution.compute, self.channel, self.store):
                break
            if tries * _POLLS_PER_ROUND * POLL_SECONDS > self._patience:
                raise NoCapacity(f"Other jobs kept the GPUs of {self.target.name}.")
            if not tries:
                log(f"Other jobs have the GPUs of {self.target.name}, so this one waits.")
            time.sleep(_POLLS_PER_ROUND * POLL_SECONDS)
            require_not_cancelled(self.client, work.execution.run_id)
        assert reserved
        try:
            yield reserved
        finally:
            self.target.release(reserved)

    def _outcome(self, child: ChildRun, own_id: str | None) -> FinetuneError | None:
        try:
            ended = self._follow(child, own_id)
        except FinetuneError as reason_to_stop:
            return reason_to_stop
        ended.wait_for_exit()
        if child.completed:
            return None
        # The job may only know that a node has gone, where that node's machine knows why.
        for peer in self.children[1:]:
            peer.poll_job()
        reasons = [
            self._failure_of(each) for each in self.children if each is ended or (each.stopped and not each.completed)
        ]
        return next((reason for reason in reasons if not isinstance(reason, MachineLost)), self._failure_of(ended))

    def _end(self, error: FinetuneError | None) -> None:
        self.heartbeat.update(stop=str(error))
        failure = None
        for child in self.children:
            try:
                child.end(error, lambda: self.heartbeat.silent)
            except TargetError as refusal:
                failure = refusal
        if failure:
            raise failure

    def _job_variables(self, work: Work, offer: Offer, node: int) -> dict[str, Any]:
        token = node_token(self.channel.token, node)
        return self.target.job_variables(work.execution.compute, offer, self.store, token)

    def _submit(self, work: Work, offer: Offer, number: int, node: int) -> FlowRun:
        parameters = {"order": work.model_dump(mode="json"), "tether": self.channel.model_dump()}
        try:
            run = run_deployment(
                f"{JOB_FLOW}/{self.target.name}",
                parameters=parameters | {"store": name_of(self.store)} | ({"node": node} if node else {}),
                job_variables=self._job_variables(work, offer, node),
                flow_run_name=f"{work.execution.flow_run}-job-{number}" + (f"-node-{node + 1}" if node else ""),
                idempotency_key=node_token(self.channel.token, node),
                timeout=0,
            )
        except ObjectNotFound:
            raise TargetError(f'Target "{self.target.name}" has no work pool yet. Run `prefect-finetune up`.') from None
        return cast(FlowRun, run)

    @contextmanager
    def _tolerating_api_errors(self) -> Iterator[None]:
        try:
            yield
            self._api_is_down = False
        except httpx.HTTPError as error:
            if not self._api_is_down:
                log(f"The Prefect API is out of reach ({error}); the job goes on.", logging.WARNING)
            self._api_is_down = True

    def _follow(self, job: ChildRun, own_id: str | None) -> ChildRun:
        """Return the job once it or its container has ended, or a node that has failed. Raise if it should be ended."""
        with Monitor(self.target.name) as monitor:
            polls = itertools.count()
            while True:
                for child in self.children:
                    child.poll_job()  # first, so that a state set just before the container stopped is seen
                    with self._tolerating_api_errors():
                        child.refresh()
                        if child.state.type in _CANCELLED:
                            raise Cancelled(_CANCELLED_MESSAGE)
                        if (child.state.is_final() or child.stopped) and (child is job or not child.completed):
                            return child
                    self._require_progress(child)
                with self._tolerating_api_errors():
                    if next(polls) % _POLLS_PER_ROUND == 0:
                        require_not_cancelled(self.client, own_id)
                        self._show(job, monitor.show)
                        if job.state.is_scheduled() and job.waited > self.target.silence_seconds:
                            self.target.live_workers()  # a live worker with a full queue is worth waiting for
                time.sleep(POLL_SECONDS)

    def _show(self, child: ChildRun, show: Callable[[float, str], None]) -> None:
        if (detail := child.status.detail if child.status else "") not in ("", self._detail):
            self._detail = detail
            log(f"{detail}.")
        if not child.state.is_running():
            show(0, detail or ("starting the container" if child.seconds else "waiting for a machine"))
            return
        progress = ArtifactFilter(
            flow_run_id=ArtifactFilterFlowRunId(any_=[child.run.id]), type=ArtifactFilterType(any_=["progress"])
        )
        for artifact in self.client.read_artifacts(artifact_filter=progress, sort=ArtifactSort.CREATED_DESC, limit=1):
            task = str(artifact.key).removeprefix("progress-")
            show(cast(float, artifact.data) / 100, f"{task}: {artifact.description}")

    def _has_started(self, child: ChildRun) -> bool:
        return bool(self.heartbeat.received) if child is self.child else child.began

    def _require_progress(self, child: ChildRun) -> None:
        target, allowed = self.target, self.channel.seconds_allowed
        if child.status and child.status.error and not child.stopped:
            raise child.status.error
        if allowed is not None and child.seconds >= allowed:
            raise LimitReached("The run has used up its max_cost or max_duration.")
        if not child.seconds and child.provisioning > (limit := min(target.capacity_seconds, self._patience)):
            cause = f" {child.status.detail}." if child.status and child.status.detail else ""
            raise NoCapacity(f"No machine came within {describe_seconds(limit)}.{cause}")
        if not self._has_started(child) and child.seconds > target.startup_seconds:
            raise TargetError(
                f"The job had a machine for {describe_seconds(target.startup_seconds)} and did not start. Read its "
                "container's log, run `prefect-finetune target check`, or raise the target's startup_seconds."
            )
        if self.heartbeat.silent:
            raise MachineLost(f"The job gave no sign of life for {describe_seconds(target.silence_seconds)}.")
        self._require_activity()

    def _require_activity(self) -> None:
        activity = self.heartbeat.received.get("activity")
        if activity != self._activity or not all(map(self._has_started, self.children)):
            self._activity, self._active_at = activity, time.monotonic()
        if time.monotonic() - self._active_at > (limit := self.target.stall_seconds):
            raise TargetError(
                f"The job made no progress for {describe_seconds(limit)}, so it was stopped. Read its log, and run "
                "again to resume. If one of its steps takes that long, raise the target's stall_seconds."
            )

    @staticmethod
    def _failure_of(child: ChildRun) -> FinetuneError:
        state, status = child.state, child.status
        message = (state.message or "").strip()
        if state.is_failed() and state.name != Interrupted.__name__:
            return from_kind(str(state.name), message)
        if status and status.error:
            return status.error
        if child.began:
            return MachineLost(
                message if state.is_failed() else f"The job ended unexpectedly ({message or state.name})."
            )
        return child.job.start_error(message or "its container ended before the job began.")


def require_not_cancelled(client: SyncPrefectClient, run_id: str | None) -> None:
    """A worker signals the runs that it started. One in a terminal has to ask."""
    if reason := trial_context.get().reason_to_stop:
        raise reason
    with suppress(ObjectNotFound):
        if run_id is None or client.read_flow_run(uuid.UUID(run_id)).state_type not in _CANCELLED:
            return
    raise Cancelled(_CANCELLED_MESSAGE)
