"""Successive halving: all trials train for a while, and only the better half goes on from its checkpoints."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from prefect_finetune.coordinator.trials import Trial
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import describe_figures
from prefect_finetune.keys import pause_path
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.sweeps import SweepParameters
from prefect_finetune.report.progress import log
from prefect_finetune.report.sweep import by_recipe
from prefect_finetune.spec.records import PauseRecord, merit

_MOST_PAUSES = 3
"""Before an eighth of the steps, the rate is still warming up and scores say little."""


def _record(trial: Trial, share: float) -> PauseRecord | None:
    assert trial.run
    found = trial.run.store.opened.read_record(pause_path(trial.run.own_key, share))
    return PauseRecord.model_validate(found) if found else None


def _metric(trial: Trial, p: SweepParameters) -> str:
    """Return the metric that ranks at a pause. One that needs a stored model's answers cannot."""
    assert trial.run
    info = trial.run.job.dataset.info
    if not info.validation:
        raise InputError("search: halving needs a labelled validation split. Set validation_data.")
    kind = kind_of(info.task)
    known = kind.training_metrics(info)
    metric = p.metric if p.metric in known else known[0]
    if p.has_several_bases and (kind.depends_on_base(metric) or kind.depends_on_tokenizer(metric)):
        raise InputError(
            f"search: halving ranks by {metric}, which cannot compare different base models. Set search=grid."
        )
    return metric


def _is_trained(trial: Trial) -> bool:
    return bool(trial.run and trial.run.cached())


def _worse_half(recipes: list[list[Trial]], merits: dict[Trial, Any]) -> list[Trial]:
    """Each recipe has a trial for each seed, and is ranked by their mean."""
    ranked = sorted(recipes, key=lambda seeds: np.mean([merits[each] for each in seeds], axis=0).tolist(), reverse=True)
    return [trial for seeds in ranked[math.ceil(len(ranked) / 2) :] for trial in seeds]


def survivors(
    trials: list[Trial], p: SweepParameters, train_until: Callable[[list[Trial], float], None]
) -> list[Trial]:
    """Return the trials that are to be finished. The scores at each pause are stored, so a repeat trains nothing."""
    alive = [trial for trial in trials if trial.run]
    metrics = {trial: _metric(trial, p) for trial in alive}
    most = max(map(len, by_recipe(alive, lambda trial: trial.values)), default=1)
    for halvings in range(min(_MOST_PAUSES, math.ceil(math.log2(most))), 0, -1):
        share = 0.5**halvings
        train_until([trial for trial in alive if p.refresh or not (_record(trial, share) or _is_trained(trial))], share)
        found = {trial: _record(trial, share) for trial in alive if not trial.error}
        records = {trial: record for trial, record in found.items() if record}
        merits = {trial: merit(record.figures, metrics[trial]) for trial, record in records.items()}
        for recipes in by_recipe(records, lambda trial: trial.values):
            for trial in _worse_half(recipes, merits):
                if not _is_trained(trial):  # finishing that costs nothing
                    trial.stopped_at = record = records[trial]
                    figures = describe_figures(record.figures)
                    log(f"{trial.label} is behind by {metrics[trial]}, and stops at step {record.step:,}: {figures}.")
        alive = [trial for trial in alive if (trial in records and not trial.stopped_at) or _is_trained(trial)]
    return alive
