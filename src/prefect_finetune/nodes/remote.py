"""The nodes that a target lends an attempt: renting them for its first job, watching them, and giving them back."""

import logging
import math
import time
from contextlib import ExitStack, suppress

from prefect.logging import get_run_logger

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import (
    FinetuneError,
    MachineLost,
    NoCapacity,
    StoreError,
    TargetError,
    Unreachable,
    printable,
)
from prefect_finetune.formatting import describe_seconds
from prefect_finetune.launch.engine import Listen, ReasonToStop, ignoring_sigterm
from prefect_finetune.launch.heartbeat import Orders, attempt_folder
from prefect_finetune.nodes.group import NodeGroup
from prefect_finetune.nodes.local import Nodes, Terms
from prefect_finetune.report.progress import log
from prefect_finetune.spec.jobs import STOP_SECONDS, Job, RawResult
from prefect_finetune.targets.allocation import Allocation, Request, Status
from prefect_finetune.targets.base import RemoteTarget

_POLL_SECONDS = 2
_EXIT_SECONDS = 20
"""For nodes that have left to be seen as stopped. Only then does a scheduler say why."""


class RemoteNodes(Nodes):
    is_remote = True

    def __init__(self, store: FinetuneStore, terms: Terms, target: RemoteTarget, request: Request, key: str) -> None:
        super().__init__(store, terms)
        self.name = request.name
        self._target = target
        self._request = request
        orders = Orders(
            target=target.name, key=key, nodes=request.compute.nodes, silence_seconds=target.silence_seconds
        )
        self._group = NodeGroup(self.store.opened, request.token, orders, self._have_stopped)
        self._heartbeat = ExitStack()
        self._is_rented = False
        self._allocation: Allocation | None = None
        self._status = Status("queued")
        self._status_since = self._status_due = time.monotonic()
        self._loss: FinetuneError | None = None
        self._warning = ""

    def _relay(self, job: Job, listen: Listen, reason_to_stop: ReasonToStop) -> RawResult:
        if self._loss:
            raise MachineLost(str(self._loss))
        if not self._is_rented:
            self._rent()
        try:
            return self._group.run(job, listen, lambda: reason_to_stop() or self._problem())
        except MachineLost as loss:
            self._dismiss()
            self._loss = self._explained(loss)
            raise self._loss from None

    def _rent(self) -> None:
        log(f"Attempt {self._terms.number}: {self._request.offer.name}, on {self._target.name}.")
        self._heartbeat.enter_context(self._group)
        self._is_rented = True
        self._allocation = self._target.start(self._request, self.store)

    def _warn_once(self, message: str) -> None:
        if message != self._warning:
            log(message, logging.WARNING)
        self._warning = message

    def _poll(self) -> None:
        assert self._allocation
        try:
            status = self._allocation.status()
            output = self._allocation.new_output().rstrip()
        except (TargetError, StoreError) as error:
            self._warn_once(f"{error} The job goes on.")
            return
        if output:
            get_run_logger().info("%s", printable(output))
        if status.detail and status.detail != self._status.detail:
            log(f"{status.detail}.")
        if status.state != self._status.state or status.machine_is_coming:
            self._status_since = time.monotonic()
        self._status = status

    def _have_stopped(self) -> bool:
        assert self._allocation
        if self._status.state != "stopped" and time.monotonic() >= self._status_due:
            self._poll()
            pause = min(self._allocation.longest_poll_seconds, (self.waited + self.seconds) / 60)
            self._status_due = time.monotonic() + max(_POLL_SECONDS, pause)
        if self._status.state == "placed" or self._group.started:
            self._placed_at = self._placed_at or time.time()
        return self._status.state == "stopped"

    def _problem(self) -> FinetuneError | None:
        """Return why the attempt should end, though its nodes have not."""
        if self._status.error:
            return self._status.error
        if self._group.started < self._request.compute.nodes:
            return self._lateness()
        limit = self._target.stall_seconds
        if time.monotonic() - self._group.active_at > limit:
            return TargetError(
                f"The job made no progress for {describe_seconds(limit)}, so it was stopped. Read its log, and run "
                "again to resume. If one of its steps takes that long, raise the target's stall_seconds."
            )
        return None

    def _lateness(self) -> FinetuneError | None:
        limits = {
            "queued": self._terms.patience,
            "waiting": min(self._target.capacity_seconds, self._terms.patience),
            "placed": self._target.startup_seconds,
        }
        limit = limits.get(self._status.state, math.inf)
        if time.monotonic() - self._status_since <= limit:
            return None
        if self._status.state == "placed":
            return TargetError(
                f"The job had a machine for {describe_seconds(limit)} and did not start. Read its log, run "
                "`prefect-finetune target check`, or raise the target's startup_seconds."
            )
        cause = f" {self._status.detail}." if self._status.detail else ""
        return NoCapacity(f"No machine came within {describe_seconds(limit)}.{cause}")

    def _dismiss(self) -> None:
        """Let the nodes end by themselves, so that their scheduler records how."""
        self._group.dismiss()
        if self._group.started < self._request.compute.nodes:
            return
        deadline = time.monotonic() + _EXIT_SECONDS
        pause = 0.2  # most exit within a second or two
        while self._status.state != "stopped" and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(1.5 * pause, _POLL_SECONDS)
            self._poll()

    def _explained(self, loss: MachineLost) -> FinetuneError:
        """A node may know only that it was told to stop, where its scheduler knows why."""
        verdict = self._status.error
        had_started = self._group.started == self._request.compute.nodes
        if verdict is None and not self._group.started:
            return TargetError("The job's nodes ended before they began. Run `prefect-finetune target check`.")
        if isinstance(verdict, TargetError) and had_started:  # they were killed, or they would have said what failed
            return MachineLost(str(verdict))
        return verdict or loss

    def release(self) -> None:
        if not self._is_rented:
            return
        with ignoring_sigterm(), self._heartbeat:  # or a cancel could leave the machines rented
            if self._allocation and not self._loss:
                self._dismiss()
            allocation = self._allocation or self._target.find(self._request, self.store)
            if doubt := release(allocation):
                log(doubt, logging.WARNING)
        with suppress(FinetuneError):
            self.store.opened.backend.delete(attempt_folder(self._request.token))


def release(allocation: Allocation | None) -> str | None:
    """See that an allocation ends. Return why that is in doubt, if it is, and raise if the target refuses."""
    deadline = time.monotonic() + STOP_SECONDS + _EXIT_SECONDS
    while allocation:
        try:
            if allocation.release():
                break
            if time.monotonic() > deadline:
                return "The job was told to stop, and its machine does not answer."
        except Unreachable as error:
            return f"{error} What is left of the job stops by itself."
        except TargetError as refusal:
            if time.monotonic() > deadline:
                raise TargetError(f"The job could not be stopped: {refusal} It stops by itself if it runs.") from None
        time.sleep(1)
    return None
