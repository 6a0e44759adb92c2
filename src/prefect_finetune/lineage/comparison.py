"""How two artifacts differ in data, recipe and score."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from prefect_finetune.errors import DamagedArtifact, InputError
from prefect_finetune.lineage.baselines import ScoredSplit
from prefect_finetune.lineage.details import Description, EvaluationSummary, ModelDescription, describe
from prefect_finetune.lineage.gate import describe_leak, paired
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.spec.folds import CROSS_VALIDATION
from prefect_finetune.spec.records import StoredVerdict
from prefect_finetune.spec.references import Record
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import resolve


class ScorePair(Record):
    split: str
    metric: str
    a: int | float | None
    b: int | float | None
    difference: int | float | None
    """B's score minus A's."""
    interval: list[float] | None


class Comparison(Record):
    a: str
    b: str
    differences: dict[str, list[Any]]
    """A's and B's value of each setting in which they differ."""
    same_rows: bool
    scores: list[ScorePair]
    verdicts: list[StoredVerdict]
    warnings: list[str]


def _settings(described: Description) -> dict[str, Any]:
    dataset = described.dataset
    rows = {f"{split} rows": count for split, count in dataset.rows.items()}
    data = {"dataset": dataset.id, **rows, "labels": dataset.labels}
    if not isinstance(described, ModelDescription):
        return data
    return {
        "task": described.task,
        **data,
        "model": described.base_model.name,
        "revision": described.base_model.version,
        **described.recipe,
        "hardware": described.hardware,
        **described.packages,
    }


def _paired_interval(store: Store, a: str, b: str, split: str, metric: str) -> list[float] | None:
    """`a` and `b` are evaluations on one dataset. Only the split that decides has an interval."""
    with suppress(DamagedArtifact, InputError):
        first = ScoredSplit(store, store.load(f"evaluations/{a}"))
        second = ScoredSplit(store, store.load(f"evaluations/{b}"))
        if split == second.name and metric in second.info.metrics:
            own, other, per_byte = paired(second, first, metric)
            return None if per_byte else second.lead(metric, own, other).interval
    return None


def _score_pairs(store: Store, a: EvaluationSummary, b: EvaluationSummary) -> Iterator[ScorePair]:
    for split, figures in a.metrics.items():
        for metric in a.intervals.get(split, figures):
            if metric not in b.metrics.get(split, ()):
                continue
            before = figures[metric]
            after = b.metrics[split][metric]
            gap = None if before is None or after is None else after - before
            ends = (
                _paired_interval(store, a.evaluation, b.evaluation, split, metric) if a.dataset == b.dataset else None
            )
            yield ScorePair(split=split, metric=metric, a=before, b=after, difference=gap, interval=ends)


def _leaks(store: Store, model: Artifact, role: str, scores: EvaluationSummary) -> Iterator[str]:
    dataset = store.peek(f"datasets/{scores.dataset}")
    if model.type != "model" or dataset is None or CROSS_VALIDATION in scores.metrics:
        return
    info = dataset.as_dataset.info
    rows = rows_trained_on(store, model, dataset, info.decision_split) if info.decision_split else None
    if rows:
        yield f"{describe_leak(role, rows, info)}, which flatters its score."


def compare(store: Store, reference_a: str, reference_b: str) -> Comparison:
    first = resolve(store, reference_a)
    second = resolve(store, reference_b)
    if first.type != second.type:
        raise InputError(f"{first.path} and {second.path} are of different types. Give two models, or two datasets.")
    a, b = describe(store, first), describe(store, second)
    before, after = _settings(a), _settings(b)
    changed = [name for name in before | after if before.get(name) != after.get(name)]

    scores = []
    warnings = []
    pairs = list(product(a.scores, b.scores))
    on_same_rows = [(one, other) for one, other in pairs if one.dataset == other.dataset]
    if pairs:
        scores_a, scores_b = (on_same_rows or pairs)[0]
        scores = list(_score_pairs(store, scores_a, scores_b))
        warnings = [*_leaks(store, first, "A", scores_a), *_leaks(store, second, "B", scores_b)]
    return Comparison(
        a=a.id,
        b=b.id,
        differences={name: [before.get(name), after.get(name)] for name in changed},
        same_rows=bool(on_same_rows),
        scores=scores,
        verdicts=[each for each in a.verdicts + b.verdicts if each.holder in (a.id, b.id)],
        warnings=warnings,
    )
