"""Running engine jobs on an attempt's nodes: the coordinator's side of `launch.heartbeat`."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from prefect_finetune.errors import EngineCrash, FinetuneError, Interrupted, MachineLost
from prefect_finetune.launch.engine import Listen, ReasonToStop, deferring_ctrl_c, ignoring_sigterm
from prefect_finetune.launch.heartbeat import Heartbeat, Orders, Peer, Report, orders_path, report_path
from prefect_finetune.spec.jobs import LONGEST_STOP_SECONDS, Job, Progress, RawResult
from prefect_finetune.store import Store

Outcome = RawResult | FinetuneError
_TICK_SECONDS = 0.1
_EXIT_SECONDS = 15


class NodeGroup:
    def __init__(self, store: Store, token: str, orders: Orders, have_stopped: Callable[[], bool]) -> None:
        """`have_stopped` asks the target, which may know sooner than their silence tells."""
        self._nodes = [Peer(report_path(token, node), Report) for node in range(orders.nodes)]
        self._heartbeat = Heartbeat(store, orders_path(token), orders, self._nodes, orders.silence_seconds)
        self._have_stopped = have_stopped
        self._are_gone = False
        self._relayed = [0] * orders.nodes
        self._progress: Progress | None = None
        self.active_at = time.monotonic()
        """When a job was last posted, or last had anything to say."""

    def __enter__(self) -> Self:
        self._heartbeat.beat()  # nodes know the store by this record
        self._heartbeat.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._heartbeat.__exit__()

    @property
    def started(self) -> int:
        """How many nodes have been heard from."""
        return sum(node.latest is not None for node in self._nodes)

    def _loss(self, node: Peer[Report]) -> FinetuneError | None:
        report = node.latest
        if report and report.left:
            return report.left.error
        if self._are_gone:
            return Interrupted("The job's nodes have stopped.")
        if report and self._heartbeat.is_silent(node):
            return Interrupted(f"The node {report.host} gave no sign of life.")
        return None

    def _look_for_their_end(self) -> None:
        if not self._are_gone and self._have_stopped():
            self._heartbeat.poll()  # for their last words
            self._are_gone = True

    def _outcome(self, node: Peer[Report], number: int) -> Outcome | None:
        report = node.latest
        if report and report.number == number and report.result is not None:
            return report.result
        if report and report.number == number and report.failure:
            return report.failure.error
        return self._loss(node)

    def _relay(self, number: int, listen: Listen) -> list[Outcome | None]:
        """Pass on what is new, and return each node's outcome so far."""
        self._look_for_their_end()
        outcomes = [self._outcome(node, number) for node in self._nodes]  # first, so that no event before one is missed
        for index, node in enumerate(self._nodes):
            events = node.latest.events if node.latest else {}
            for serial in sorted(events):
                if serial > self._relayed[index]:
                    self._relayed[index] = serial
                    self.active_at = time.monotonic()
                    listen(events[serial])
        first = self._nodes[0].latest
        if first and first.number == number and first.progress and first.progress != self._progress:
            self._progress = first.progress
            self.active_at = time.monotonic()
            listen(first.progress)
        return outcomes

    def _await_errors(self, number: int, listen: Listen, seconds: float) -> list[FinetuneError]:
        is_posted = self._heartbeat.record.number == number
        deadline = time.monotonic() + seconds
        outcomes = self._relay(number, listen)
        while is_posted and None in outcomes and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
            outcomes = self._relay(number, listen)
        return [outcome for outcome in outcomes if isinstance(outcome, FinetuneError)]

    def _post(self, job: Job, number: int) -> None:
        """A job starts once all its nodes are there."""
        if self._heartbeat.record.number == number:
            return
        self.active_at = time.monotonic()
        if all(node.latest and node.latest.ready for node in self._nodes):
            self._heartbeat.announce(number=number, job=job, abort=False)

    def run(self, job: Job, listen: Listen, reason_to_stop: ReasonToStop) -> RawResult:
        """Run an engine job on the nodes, and return its result. When one fails, the others are stopped."""
        number = self._heartbeat.record.number + 1
        try:
            while True:
                with deferring_ctrl_c():
                    outcomes = self._relay(number, listen)
                results = [outcome for outcome in outcomes if isinstance(outcome, dict)]
                if len(results) == len(outcomes):
                    return results[0]
                if any(isinstance(outcome, FinetuneError) for outcome in outcomes):
                    break
                self._post(job, number)
                if reason := reason_to_stop():
                    raise reason
                time.sleep(_TICK_SECONDS)
        except BaseException:
            self._heartbeat.announce(leave=True)
            with ignoring_sigterm(), suppress(Exception):
                self._await_errors(number, listen, LONGEST_STOP_SECONDS)
            raise
        self._heartbeat.announce(abort=True)
        late = self._await_errors(number, listen, self._heartbeat.record.silence_seconds + _EXIT_SECONDS)
        raise _cause([*late, *(outcome for outcome in outcomes if isinstance(outcome, FinetuneError))])

    def dismiss(self, seconds: float = _EXIT_SECONDS) -> None:
        """Tell the nodes to leave, and wait for those that have started. One that is training checkpoints first."""
        self._heartbeat.announce(leave=True)
        self._heartbeat.poll()
        deadline = time.monotonic() + seconds
        while any(node.latest and not self._loss(node) for node in self._nodes) and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)


def _cause(errors: list[FinetuneError]) -> FinetuneError:
    """When one rank fails, the others fail on the broken connection or are stopped. The one with a reason counts."""
    consequences = {EngineCrash: 1, MachineLost: 2}
    cause = min(errors, key=lambda error: consequences.get(type(error), 0))
    return MachineLost(str(cause)) if isinstance(cause, Interrupted) else cause
