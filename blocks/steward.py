"""A worker's part in one job on a cluster: get the machines, run the flow beside them, and give them back."""

import logging
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from prefect_finetune.errors import FinetuneError, MachineLost, TargetError
from prefect_finetune.launch import STOP_SECONDS
from prefect_finetune.launch.crew import BEAT_SECONDS, declare_gone, has_gathered
from prefect_finetune.launch.processes import stop_trees
from prefect_finetune.spec.orders import Tether
from prefect_finetune.store import Store
from prefect_finetune.store.pulse import COORDINATOR, Ear, Pulse
from prefect_finetune.targets.clusters.allocation import Allocation
from prefect_finetune.targets.clusters.shell import Unreachable
from prefect_finetune.targets.clusters.watch import RELEASE, WORKER, as_record
from prefect_finetune.targets.machines import Sighting

_TICK_SECONDS = 0.5
_LOOK_SECONDS = (2, 30)
"""At first, and at most: a scheduler is shared, and a long wait needs no quick answer."""
_FLOW_SECONDS = 30
"""For a flow run whose nodes have gone to end by itself."""


class Steward:
    def __init__(
        self,
        allocation: Allocation,
        store: Store,
        tether: Tether,
        nodes: int,
        start_flow: Callable[[], "subprocess.Popen[bytes]"],
        log: Callable[[int, str], None],
    ) -> None:
        self._allocation, self._store, self._tether, self._nodes = allocation, store, tether, nodes
        self._start_flow, self._log = start_flow, log
        self._coordinator = Ear(store, tether, COORDINATOR, min(BEAT_SECONDS, tether.silence_seconds / 20))
        self._pulse = Pulse(store, tether.crew, WORKER, lambda _: self._coordinator.look(), [RELEASE], BEAT_SECONDS)
        self._flow: subprocess.Popen[bytes] | None = None
        self._sighting = Sighting("waiting")
        self._complaint = ""
        self.asked_to_stop = threading.Event()

    def start(self) -> str:
        """Returns the id of the request for machines."""
        self._pulse.says = as_record(self._sighting)
        self._pulse.beat()  # nodes know the store by this record
        try:
            return self._allocation.start()
        except Unreachable as error:
            with suppress(Unreachable, FinetuneError):
                self._allocation.release()
            raise TargetError(str(error)) from None

    def _look(self) -> None:
        try:
            sighting = self._allocation.look()
            if output := self._allocation.new_output().rstrip():
                self._log(logging.INFO, output)
        except Unreachable as error:
            if self._complaint != (complaint := f"{error} The job goes on."):
                self._log(logging.WARNING, complaint)
            self._complaint = complaint
            return
        if sighting.detail and sighting.detail != self._sighting.detail:
            self._log(logging.INFO, f"{sighting.detail}.")
        self._sighting, self._complaint = sighting, ""
        if sighting.status != "stopped":
            self._pulse.say(**as_record(sighting))

    def _follow(self) -> None:
        """Until the flow run or the machines have ended, or are no longer wanted."""
        started, due = time.monotonic(), 0.0
        while not (self.asked_to_stop.is_set() or self._pulse.heard or (self._coordinator.silent and not self._flow)):
            ended = self._flow is not None and self._flow.poll() is not None
            if ended or time.monotonic() >= due:
                self._look()
                soonest, latest = _LOOK_SECONDS
                due = time.monotonic() + min(latest, max(soonest, (time.monotonic() - started) / 60))
            if ended or self._sighting.status == "stopped":
                return
            if self._sighting.status == "placed" and not self._flow:
                self._flow = self._start_flow()
            time.sleep(_TICK_SECONDS)

    def _await_verdict(self) -> None:
        """Nodes that have left may be listed for a moment yet, and only then does Slurm say why."""
        deadline = time.monotonic() + 10
        while self._flow and self._sighting.status == "placed" and not self._complaint and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
            self._look()

    def _end_flow(self) -> None:
        if not self._flow:
            return
        if self._sighting.status == "stopped":
            with suppress(FinetuneError):
                declare_gone(self._store, self._tether.token, str(self._sighting.error or "Its machines have gone."))
            with suppress(subprocess.TimeoutExpired):
                self._flow.wait(_FLOW_SECONDS)
        stop_trees([self._flow], STOP_SECONDS + _FLOW_SECONDS)

    def _release(self) -> None:
        deadline = time.monotonic() + STOP_SECONDS
        try:
            while not self._allocation.release() and time.monotonic() < deadline:
                time.sleep(1)
        except (Unreachable, TargetError) as error:
            self._log(logging.WARNING, f"{error} What is left of the job stops by itself.")

    def finish(self) -> Sighting:
        """See the job to its end, and say how its machines ended."""
        with self._pulse:
            try:
                self._follow()
            except FinetuneError as error:
                self._sighting = Sighting("stopped", error)
            finally:
                self._end_flow()
                self._await_verdict()
                self._release()
            ending = replace(self._sighting, status="stopped")
            # Nodes that had started and then failed were killed: their own errors reach the flow run directly.
            with suppress(FinetuneError):
                if isinstance(ending.error, TargetError) and has_gathered(self._store, self._tether.token, self._nodes):
                    ending = replace(ending, error=MachineLost(str(ending.error)))
        self._pulse.say(**as_record(ending))
        return ending
