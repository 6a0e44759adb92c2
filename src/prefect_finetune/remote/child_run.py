"""A remote job as its coordinator sees it: a flow run, a container, and the time it has had a machine."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import httpx
from prefect import states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import ObjectNotFound

from prefect_finetune.errors import Cancelled, FinetuneError, LimitReached, TargetError
from prefect_finetune.report.progress import log
from prefect_finetune.spec.jobs import LONGEST_STOP_SECONDS, STOP_SECONDS
from prefect_finetune.targets.job import JobStatus, RemoteJob

POLL_SECONDS = 1
_STATUS_SECONDS = 2
_EXIT_SECONDS = 20
"""For a job that has set its final state to send its last logs and exit."""
_SUBMISSION_SECONDS = 15
"""For a worker that has claimed the run to be seen starting a container."""


class ChildRun:
    def __init__(self, client: SyncPrefectClient, run: FlowRun, job: RemoteJob) -> None:
        self.client = client
        self.run = run
        self.job = job
        self.status: JobStatus | None = None
        # Wall-clock times, because a laptop's monotonic clock stops while it sleeps and the bill does not.
        self._sent = time.time()
        self._claimed: float | None = None
        self._placed: float | None = None
        self._ended: float | None = None
        self._polled = 0.0
        self._unreachable = False

    @property
    def state(self) -> State[Any]:
        return cast("State[Any]", self.run.state)

    @property
    def began(self) -> bool:
        # Not `start_time`, which Prefect also gives a run that ends without having started.
        return self.run.run_count > 0

    @property
    def completed(self) -> bool:
        return self.state.is_completed()

    @property
    def stopped(self) -> bool:
        return self.status is not None and self.status.state == "stopped"

    @property
    def seconds(self) -> float:
        """The seconds for which it has had a machine."""
        return (self._ended or time.time()) - self._placed if self._placed else 0

    @property
    def waited(self) -> float:
        return (self._placed or self._ended or time.time()) - self._sent

    @property
    def provisioning(self) -> float:
        """Seconds since a worker took the run, or since a machine was last on its way."""
        return time.time() - self._claimed if self._claimed else 0

    def refresh(self) -> None:
        try:
            self.run = self.client.read_flow_run(self.run.id)
        except ObjectNotFound:
            self.run.state = states.Cancelled(message="The flow run was deleted.")
        if self.state.is_pending() or self.run.infrastructure_pid:
            self._claimed = self._claimed or time.time()
        waiting = self.status and self.status.state == "waiting"
        if (self.began and not waiting) or (self._claimed and not self.job.visible):
            self._placed = self._placed or time.time()

    def poll_job(self, at_once: bool = False) -> None:
        if self.stopped or (not at_once and time.time() - self._polled < _STATUS_SECONDS):
            return
        self._polled = time.time()
        try:
            self.status = self.job.status(self.run.infrastructure_pid)
        except TargetError as error:
            if not self._unreachable:
                log(f"Cannot ask about the job's container: {error}", logging.WARNING)
            self._unreachable = True
            return
        self._unreachable = False
        if self.status and self.status.machine_is_coming:
            self._claimed = time.time()
        if self.status and self.status.state == "placed":
            self._placed = self._placed or time.time()

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
            self.poll_job()
            with suppress(httpx.HTTPError):
                self.refresh()
        return True

    def wait_for_exit(self) -> None:
        if not (self.job.visible and self.run.infrastructure_pid):
            return
        began = time.monotonic()
        while not self.stopped and (waited := time.monotonic() - began) < _EXIT_SECONDS:
            time.sleep(min(0.2 + waited / 4, _STATUS_SECONDS))  # most exit within a second or two
            self.poll_job(at_once=True)

    def end(self, error: FinetuneError | None, silent: Callable[[], bool]) -> None:
        """Leave no container running and the flow run in a final state. A training job checkpoints first."""
        try:
            self._cancel_if_not_begun(error)
            if self.job.visible:
                self._stop_container(silent)
            elif self.began:
                self._wait(lambda: self.state.is_final() or silent(), LONGEST_STOP_SECONDS + _EXIT_SECONDS)
        finally:
            self._ended = time.time()
            if error:
                self.record(error)

    def record(self, error: FinetuneError) -> None:
        """Make the flow run's state say why it was ended, unless it completed or failed by itself."""
        with suppress(httpx.HTTPError):
            self.refresh()
            if not self.completed and (isinstance(error, Cancelled | LimitReached) or not self.state.is_failed()):
                self._set_final_state(error)

    def _cancel_if_not_begun(self, error: FinetuneError | None) -> None:
        """Keep a job that has not begun from beginning."""
        if self.status:  # the container comes first; the API may be slow
            return
        with suppress(httpx.HTTPError):
            self.refresh()
            if error and not self.began and not self.state.is_final():
                self._set_final_state(error)
                history = self.client.read_flow_run_states(self.run.id)
                if self.job.visible and any(state.is_pending() for state in history):
                    self._wait(lambda: bool(self.status or self.run.infrastructure_pid), _SUBMISSION_SECONDS)

    def _stop_container(self, silent: Callable[[], bool]) -> None:
        refusals: list[TargetError] = []

        def gone() -> bool:
            refusals.clear()
            try:
                self.job.stop(self.run.infrastructure_pid)
            except TargetError as refusal:
                refusals.append(refusal)
            if self.stopped or not (refusals or self.status or self.run.infrastructure_pid):
                return True
            time.sleep(_STATUS_SECONDS - POLL_SECONDS)
            return False

        if self.began:  # a job that is alive may be writing a large checkpoint
            self._wait(lambda: gone() or silent(), LONGEST_STOP_SECONDS - STOP_SECONDS)
        if self.stopped or self._wait(gone, STOP_SECONDS + _EXIT_SECONDS):
            return
        if refusals:
            raise TargetError(
                f"The container of {self.run.name} could not be stopped: {refusals[-1]} "
                "It stops by itself if it is alive; check with `prefect-finetune aws status`."
            )
        log(f"The container of {self.run.name} was told to stop, and its machine does not answer.", logging.WARNING)

    def _set_final_state(self, error: FinetuneError) -> None:
        if self.state.is_crashed() and not self.began:  # the worker's own account is the fuller one
            return
        crashed = self.began and not isinstance(error, Cancelled | LimitReached)
        state: State[Any] = states.Crashed(message=str(error)) if crashed else states.Cancelled(message=str(error))
        with suppress(ObjectNotFound):
            self.client.set_flow_run_state(self.run.id, state, force=True)
