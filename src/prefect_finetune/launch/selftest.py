"""Running the self-test to its end: a check that brings the engine down fails, and a new engine does the rest."""

import time
from collections.abc import Callable
from typing import Any

from prefect_finetune.errors import EngineCrash, FinetuneError, InputError, NonFiniteLoss, OutOfMemory
from prefect_finetune.keys import evaluate_key
from prefect_finetune.launch.engine import Listen, ReasonToStop
from prefect_finetune.spec.jobs import (
    CheckResult,
    CheckStarted,
    EvaluateJob,
    Event,
    Job,
    RawResult,
    SelfTestJob,
    TrainJob,
)
from prefect_finetune.spec.parameters import Scoring
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.spec.results import JobsLeft, Trained

Launch = Callable[[Job, Listen, ReasonToStop], RawResult]

_CHECK_ERRORS = (EngineCrash, InputError, NonFiniteLoss, OutOfMemory)
_SILENT_SECONDS = 300
"""A check that takes longer has hung, as one does when NCCL cannot reach its peers."""


class SelfTestRunner:
    def __init__(self, listen: Listen) -> None:
        self._listen = listen
        self._results: dict[str, CheckResult] = {}
        self._current: str | None = None
        self._heard_at: float | None = None

    def _hear(self, event: Event) -> None:
        if isinstance(event, CheckStarted | CheckResult) and event.name in self._results:  # every node reports
            return
        if isinstance(event, CheckStarted):
            self._current = event.name
            self._heard_at = time.monotonic()
        elif isinstance(event, CheckResult):
            self._results[event.name] = event
            self._current = None
            self._heard_at = None
        self._listen(event)

    def _overdue(self) -> EngineCrash | None:
        if self._heard_at and time.monotonic() - self._heard_at > _SILENT_SECONDS:
            return EngineCrash(f"It did not end within {_SILENT_SECONDS} seconds, so the other checks were not made.")
        return None

    def run(self, job: SelfTestJob, launch: Launch) -> list[CheckResult]:
        for name, whole in self._run_checks(job, launch).items():
            if not self._run_whole_job(name, whole, launch):
                break
        return list(self._results.values())

    def _run_checks(self, job: SelfTestJob, launch: Launch) -> dict[str, TrainJob]:
        """Return the jobs that the engine has left to its launcher, by the name of their check."""
        while True:
            try:
                found = launch(job.model_copy(update={"done": list(self._results)}), self._hear, self._overdue)
                return JobsLeft.model_validate(found).jobs
            except _CHECK_ERRORS as error:
                if job.only and not self._current and isinstance(error, InputError):  # a name that is no check's
                    raise
                if not self._fail(error):
                    return {}

    def _run_whole_job(self, name: str, job: TrainJob, launch: Launch) -> bool:
        """Train in a new engine and, if there are rows to score, score the stored model in another."""
        self._hear(CheckStarted(name=name, fraction_done=1))
        try:
            trained = Trained.model_validate(launch(job, lambda _: None, self._overdue))
            seen = f"a job stored its model under {trained.training.strategy}, and all its ranks ended"
            if job.dataset.info.validation:
                launch(_scoring_of(job, trained), lambda _: None, self._overdue)
                seen += "; another scored it"
        except _CHECK_ERRORS as error:
            return self._fail(error)
        self._hear(CheckResult(name=name, status="passed", detail=seen))
        return True

    def _fail(self, error: FinetuneError) -> bool:
        """Return whether to go on. What hangs one check would hang them all."""
        going = bool(self._current) and not self._overdue()
        self._hear(CheckResult(name=self._current or "engine", status="failed", detail=str(error)))
        return going


def _scoring_of(job: TrainJob, trained: Trained) -> EvaluateJob:
    model = ModelSource(origin="stored", name=job.model.name, version=trained.id, artifact=trained.path)
    key = evaluate_key(job.dataset.id, model, Scoring())
    return EvaluateJob(
        store=job.store, hardware=job.hardware, key=key, dataset=job.dataset, model=model, scoring=Scoring()
    )


def as_json(results: list[CheckResult]) -> dict[str, Any]:
    return {"checks": [result.model_dump(exclude={"event"}) for result in results]}
