"""A run's own metrics. They are loaded and tried on the coordinator, before any machine starts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from prefect.utilities.timeout import timeout

from prefect_finetune.blocks.endpoint import endpoint_at
from prefect_finetune.errors import InputError, LimitReached
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.gate import choose_metric
from prefect_finetune.scores.judge import Judge
from prefect_finetune.scores.own import Metric, load_metric
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.fields import Group, seconds_in
from prefect_finetune.spec.parameters import OwnMetrics, Scoring
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.store import Store

_TRIAL_ROWS = 32
_FIGURES = ("rows", "loss", "tokens", "answered_rows", "answer_tokens")


@contextmanager
def _within(max_duration: str | None, began: float) -> Iterator[None]:
    """A user's function may hang. Prefect's timeout can interrupt a sleep, a request and a regular expression."""
    left = max(0.01, began + seconds_in(max_duration) - time.monotonic()) if max_duration else None
    try:
        with timeout(left):
            yield
    except TimeoutError:
        message = f"metrics: they did not end within max_duration={max_duration}. Mend them, or raise it."
        raise LimitReached(message, limit="max_duration") from None


def own_metrics(parameters: Group, store: Store) -> dict[str, Metric]:
    options = parameters.part(OwnMetrics)
    max_duration = getattr(parameters, "max_duration", None)  # a sweep's form has no whole Budget
    limit = partial(_within, max_duration, time.monotonic())
    found: dict[str, Metric] = {}
    endpoint = endpoint_at("judge_url", options.judge_url, options.judge_model) if options.judge_url else None
    judge = Judge(endpoint, options.judge_question, store) if endpoint else None
    for spec in dict.fromkeys(options.metrics or ()):
        with limit():
            metric = load_metric(spec, current_settings().base_folder, judge)
        if metric.name in found:
            raise InputError(f'metrics: two of them are called "{metric.name}". Rename one.')
        found[metric.name] = replace(metric, limit=limit)
    return found


def try_metrics(metrics: dict[str, Metric], dataset: DatasetRef, scoring: Scoring, store: Store) -> None:
    """Call each with the references as its outputs, so that a mistake in it costs no training."""
    info = dataset.info
    kind = kind_of(info.task)
    for name, metric in metrics.items():
        if name in (choose_metric("metrics", None, info), *info.metrics, *_FIGURES):
            raise InputError(f'metrics: "{name}" is reported already. Rename yours, or leave it out.')
        kind.require_metric(name, scoring, info)
        rows = 1 if isinstance(metric.function, Judge) else _TRIAL_ROWS  # a judge is paid for each
        metric.outcomes(kind.example_outputs(store, dataset, rows))
