"""Running a sweep's trials: a few at a time, within one budget."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from prefect_finetune.errors import Cancelled, LimitReached
from prefect_finetune.formatting import show_values
from prefect_finetune.launch.engine import ignoring_sigterm
from prefect_finetune.nodes.cancels import CancelWatch
from prefect_finetune.report.progress import TrialContext, log, trial_context
from prefect_finetune.report.result import RunResult
from prefect_finetune.run import Run
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.plans import Spend, is_done
from prefect_finetune.spec.records import PauseRecord

_LEAST_SHARE = 0.01
"""Of the cap. Less than this would start a machine to no purpose."""


@dataclass(eq=False)
class Trial:
    number: int
    values: dict[str, Any]
    run: Run[TrainJob] | None = None
    metric: str | None = None
    result: RunResult | None = None
    error: Exception | None = None
    stopped_at: PauseRecord | None = None
    """Its last scores, if it fell behind and was not resumed."""
    spends: list[Spend] = field(default_factory=list)

    @property
    def label(self) -> str:
        return show_values(self.values)

    @property
    def ran_out_of_money(self) -> bool:
        return isinstance(self.error, LimitReached) and self.error.limit == "max_cost"

    @property
    def status(self) -> str:
        if self.result and self.result.model:
            return "cached" if self.result.model.cached else "trained"
        if self.error:
            return "stopped" if isinstance(self.error, LimitReached | Cancelled) else "failed"
        if self.stopped_at:
            return "stopped early"
        return "paused" if self.spends else "not started"


RunTrial = Callable[[Trial, float | None], None]
"""Makes a flow run of a trial, which may spend so many dollars."""


@dataclass(frozen=True)
class _Running:
    trial: Trial
    dollars: float
    environment: dict[str, str]


class _Pool:
    def __init__(self, trials: list[Trial], cap: float | None, run_trial: RunTrial) -> None:
        self._trials = trials
        self._cap = cap
        self._run_trial = run_trial
        self._stop = threading.Event()
        self._cancels = CancelWatch()
        self._running: dict[Future[None], _Running] = {}

    def _dollars_left(self, cap: float) -> float:
        """Running trials count with all that they may spend, so together they cannot pass the cap."""
        promised = sum(running.dollars for running in self._running.values())
        spent = sum(spend.estimated_dollars or 0 for trial in self._trials for spend in trial.spends)
        return cap - promised - spent

    def _run(self, trial: Trial, dollars: float | None, environment: dict[str, str]) -> None:
        trial_context.set(TrialContext(trial.label, environment, self._stop))
        self._run_trial(trial, dollars)

    def _start(self, threads: ThreadPoolExecutor, queue: list[Trial], free: list[dict[str, str]], paid: bool) -> None:
        """Start as many trials as there is room and money for."""
        while queue and free:
            dollars = self._cap
            if self._cap and paid:
                left = self._dollars_left(self._cap)
                if left < self._cap * _LEAST_SHARE:
                    return
                dollars = left / min(len(free), len(queue))
            trial = queue.pop(0)
            environment = free.pop()
            future = threads.submit(contextvars.copy_context().run, self._run, trial, dollars, environment)
            self._running[future] = _Running(trial, (dollars or 0) if paid else 0, environment)

    def run_all(self, queue: list[Trial], free: list[dict[str, str]], paid: bool = True) -> None:
        """`free` has the engine's environment for each trial that may run at once."""
        with ThreadPoolExecutor(len(free)) as threads:
            try:
                self._start(threads, queue, free, paid)
                while self._running:
                    for future in wait(self._running, timeout=2, return_when=FIRST_COMPLETED).done:
                        future.result()
                        free.append(self._running.pop(future).environment)
                    self._cancels.require_not_cancelled()
                    self._start(threads, queue, free, paid)
            except BaseException:
                self._stop.set()
                with ignoring_sigterm():  # the trials are saving their checkpoints
                    wait(self._running)
                raise


def run_trials(
    trials: list[Trial], chosen: list[Trial], concurrency: int, cap: float | None, run_trial: RunTrial
) -> None:
    """Run the `chosen` trials. What all `trials` have spent counts against the cap."""
    runs = {trial: trial.run for trial in chosen if trial.run}
    missing = [trial for trial, run in runs.items() if not is_done(run.cache_hits())]
    log(f"{len(chosen):,} trials, of which {len(missing):,} have work to do.")
    free: list[dict[str, str]] = [{}]
    at_once = min(concurrency, len(missing))
    if at_once > 1:
        first = runs[missing[0]]
        free = first.target.share(first.execution, at_once)
    pool = _Pool(trials, cap, run_trial)
    pool.run_all([trial for trial in runs if trial not in missing], [{}], paid=False)
    pool.run_all(missing.copy(), free)
    if cap and len(free) > 1:  # those that ran out of their share go on with what the others left
        pool.run_all([trial for trial in missing if trial.ran_out_of_money], free[:1])
