"""Launching an engine job and showing it, on this machine. `RemoteNodes` does the same on a target's."""

import math
import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

from prefect.context import FlowRunContext

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import FinetuneError, Interrupted, LimitReached
from prefect_finetune.launch.engine import Listen, ReasonToStop, run_engine
from prefect_finetune.launch.fallback import run_within_memory
from prefect_finetune.launch.hardware import on_this_node
from prefect_finetune.nodes.cancels import CancelWatch
from prefect_finetune.report.progress import Monitor, trial_context
from prefect_finetune.spec.jobs import Hardware, Job, RawResult
from prefect_finetune.spec.references import Record

R = TypeVar("R", bound=Record)

_ALL_GPUS = threading.Lock()
"""Steps that a flow has submitted side by side take turns on this machine's GPUs."""


@dataclass(frozen=True)
class Terms:
    """What one attempt may take, and what the earlier ones have found."""

    number: int = 1
    seconds_allowed: float | None = None
    patience: float = math.inf
    """The seconds for which it may queue."""
    save_seconds: float = 0
    """The plan's estimate for one checkpoint."""
    fitted: dict[str, Hardware] = field(default_factory=dict)
    """The latest layout of each unfinished job, since a lack of memory may end the nodes along with the engine."""


class Nodes:
    is_remote = False

    def __init__(self, store: FinetuneStore, terms: Terms | None = None) -> None:
        self.store = store
        self.name: str | None = None
        self.hardware: Hardware | None = None
        """Of the latest job, if any has run."""
        self._terms = terms or Terms()
        self._cancels = CancelWatch()
        # Wall-clock times, because a laptop's monotonic clock stops while it sleeps and the bill does not.
        self._asked_at: float | None = None
        self._placed_at: float | None = None
        self.variables: dict[str, str] = {}
        """For each of its jobs on this machine."""

    @property
    def seconds(self) -> float:
        """How long it has had machines."""
        return time.time() - self._placed_at if self._placed_at else 0

    @property
    def waited(self) -> float:
        return (self._placed_at or time.time()) - self._asked_at if self._asked_at else 0

    def launch(self, title: str, job: Job, shape: type[R], lock_lost: threading.Event | None = None) -> R:
        """Run a job to its end, in a leaner layout if memory runs out, and return its result as this record."""

        def taken_over() -> FinetuneError | None:
            if lock_lost and lock_lost.is_set():
                return Interrupted("Another run took this work over while the store was out of reach. Run again.")
            return None

        def run(job: Job, listen: Listen) -> RawResult:
            self._terms.fitted[title] = job.hardware
            return self.run(job, listen, taken_over)

        job = job.model_copy(update={"hardware": self._terms.fitted.get(title, job.hardware)})
        with Monitor(title) as monitor:
            result = run_within_memory(job, monitor, run)
        del self._terms.fitted[title]
        return shape.model_validate(result)

    def run(self, job: Job, listen: Listen, reason_to_stop: ReasonToStop) -> RawResult:
        """Start the engine once, and relay what it reports."""
        self._cancels.require_not_cancelled()  # before a machine is rented
        self._asked_at = self._asked_at or time.time()
        self.hardware = job.hardware.model_copy(update={"save_seconds": self._terms.save_seconds})
        job = job.model_copy(update={"hardware": self.hardware})
        return self._relay(job, listen, lambda: self._reason_to_stop() or reason_to_stop())

    def _relay(self, job: Job, listen: Listen, reason_to_stop: ReasonToStop) -> RawResult:
        self._placed_at = self._asked_at
        job = job.model_copy(update={"hardware": on_this_node(job.hardware)})
        environment = self.store.access.to_environment() | trial_context.get().environment | self.variables
        has_no_share = job.hardware.device == "cuda" and "CUDA_VISIBLE_DEVICES" not in environment
        with _ALL_GPUS if has_no_share else nullcontext():
            return run_engine(job, listen, environment, reason_to_stop)

    def _reason_to_stop(self) -> FinetuneError | None:
        if context := FlowRunContext.get():  # by itself, Prefect suspends a run only between tasks
            context.flow_run_suspension_request.raise_if_requested()
        self._cancels.require_not_cancelled()
        allowed = self._terms.seconds_allowed
        if allowed is not None and self.seconds >= allowed:
            return LimitReached("The run has used up its max_cost or max_duration.")
        return None

    def release(self) -> None:
        """Give the machines back."""
