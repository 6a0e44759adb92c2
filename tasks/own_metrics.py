"""A run's own metrics. They are loaded and tried on the coordinator, before any machine starts."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from prefect.utilities.timeout import timeout

from prefect_finetune.blocks.endpoint import endpoint_at
from prefect_finetune.errors import InputError, LimitReached
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.gate import choose_metric
from prefect_finetune.scores import json_fields
from prefect_finetune.scores.judge import Judge
from prefect_finetune.scores.own import Metric, load_metric
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.fields import Group, seconds_in
from prefect_finetune.spec.parameters import Answering, OwnMetrics, Scoring
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.store import Store

_TRIAL_ROWS = 32
_FIGURES = ("rows", "loss", "tokens", "answered_rows", "answer_tokens")


@contextmanager
def _within(parameter: str, max_duration: str | None, began: float) -> Iterator[None]:
    """A user's function may hang. Prefect's timeout can interrupt a sleep, a request and a regular expression."""
    left = max(0.01, began + seconds_in(max_duration) - time.monotonic()) if max_duration else None
    try:
        with timeout(left):
            yield
    except TimeoutError:
        message = f"{parameter}: they did not end within max_duration={max_duration}. Mend them, or raise it."
        raise LimitReached(message, limit="max_duration") from None


def time_limit(parameters: Group, parameter: str) -> Callable[[], AbstractContextManager[None]]:
    max_duration = getattr(parameters, "max_duration", None)  # a sweep's form has no whole Budget
    return partial(_within, parameter, max_duration, time.monotonic())


def _has_json_answers(parameters: Group, dataset: DatasetRef, store: Store) -> bool:
    kind = kind_of(dataset.info.task)
    if not (kind.generates and dataset.info.decision_split and parameters.part(Answering).answers):
        return False
    references = kind.example_outputs(store, dataset, _TRIAL_ROWS).truth
    return 2 * sum(json_fields.fields_of(each or "") is not None for each in references) > len(references)


def own_metrics(parameters: Group, store: Store, dataset: DatasetRef | None = None) -> dict[str, Metric]:
    """Return those that were asked for, and the one that JSON answers get unasked."""
    options = parameters.part(OwnMetrics)
    limit = time_limit(parameters, "metrics")
    found: dict[str, Metric] = {}
    endpoint = endpoint_at("judge_url", options.judge_url, options.judge_model) if options.judge_url else None
    judge = Judge(endpoint, options.judge_question, store) if endpoint else None
    for spec in dict.fromkeys(options.metrics or ()):
        with limit():
            metric = load_metric(spec, current_settings().base_folder, judge)
        if metric.name in found:
            raise InputError(f'metrics: two of them are called "{metric.name}". Rename one.')
        found[metric.name] = replace(metric, limit=limit)
    if dataset and _has_json_answers(parameters, dataset, store):
        found.setdefault(json_fields.NAME, load_metric(json_fields.NAME, Path(), None))
    return found


def tried_metrics(parameters: Group, dataset: DatasetRef, store: Store) -> dict[str, Metric]:
    """Call each with the references as its outputs, so that a mistake in it costs no training.

    Returns one for each number that they name.
    """
    info = dataset.info
    kind = kind_of(info.task)
    found: dict[str, Metric] = {}
    for metric in own_metrics(parameters, store, dataset).values():
        reported = [choose_metric("metrics", None, info), *info.metrics, *_FIGURES]
        kind.require_metric(metric.name, parameters.part(Answering).part(Scoring), info)
        rows = 1 if isinstance(metric.function, Judge) else _TRIAL_ROWS  # a judge is paid for each
        for name in metric.named_outcomes(kind.example_outputs(store, dataset, rows)):
            if name in (*reported, *found):
                raise InputError(f'metrics: "{name}" is reported already. Rename yours, or leave it out.')
            found[name] = replace(metric, name=name)
    return found
