"""The metrics of classes and of numbers, and where a model goes wrong. Scores, intervals and the gate use them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from prefect_finetune.scores.outcomes import Array, Outcomes, mean_of, ratio
from prefect_finetune.spec.records import Audit
from prefect_finetune.spec.references import DatasetInfo, DatasetSchema, Record

_UNEVEN = 2
"""From this ratio of the commonest class to the rarest, accuracy hides a model that ignores a class."""
_FEWEST_ROWS_TO_TELL = 100
BREAKDOWN_FILE = "breakdown.json"


class ClassFigures(Record):
    rows: int
    precision: float | None
    recall: float | None
    f1: float | None


class Mistake(Record):
    idx: int
    texts: list[str]
    label: str
    prediction: str
    confidence: float | None


class Coverage(Record):
    """What comes of answering only the rows of at least this confidence."""

    min_confidence: float
    share: float
    accuracy: float


class Breakdown(Record):
    per_class: dict[str, ClassFigures] = Field(default_factory=dict)
    mistakes: list[Mistake] = Field(default_factory=list)
    coverage: list[Coverage] = Field(default_factory=list)
    confusion: list[list[int]] = Field(default_factory=list)
    """[true class][predicted class]."""
    confused: list[int] = Field(default_factory=list)
    """The classes that `confusion` shows. One more row and column, if there, stand for all others."""


def _counts(sums: Array) -> list[Array]:
    """Hits, guesses and labels, each [resamples, classes]."""
    return np.split(sums[:, 1:], 3, axis=1)


def _class_f1(sums: Array) -> Array:
    hits, guessed, true = _counts(sums)
    return ratio(2 * hits, guessed + true)


def _macro_f1(sums: Array) -> Array:
    each = _class_f1(sums)
    return ratio(np.nansum(each, axis=1), np.isfinite(each).sum(axis=1))


def _micro_f1(sums: Array) -> Array:
    hits, guessed, true = (each.sum(axis=1) for each in _counts(sums))
    return ratio(2 * hits, guessed + true)


def _matthews(sums: Array) -> Array:
    """A constant answer gets 0, which is this metric's limit there and what GLUE reports."""
    rows = sums[:, 0]
    hits, guessed, true = _counts(sums)
    spread = (rows**2 - (guessed**2).sum(axis=1)) * (rows**2 - (true**2).sum(axis=1))
    return np.nan_to_num(ratio(hits.sum(axis=1) * rows - (guessed * true).sum(axis=1), np.sqrt(spread)))


def _correlation(sums: Array) -> Array:
    x, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
    spread = (xx - x * x) * (yy - y * y)
    return ratio(xy - x * y, np.sqrt(spread * (spread > 1e-12)))


# Macro F1 is over the classes that occur or are predicted.
# With several labels a row, accuracy counts the rows that have all of them right.
_VALUES: dict[str, Callable[[Array], Array]] = {
    "accuracy": mean_of,
    "macro_f1": _macro_f1,
    "micro_f1": _micro_f1,
    "matthews_correlation": _matthews,
    "pearson": _correlation,
    "spearmanr": _correlation,
    "rmse": lambda sums: np.sqrt(mean_of(sums)),
    "mae": mean_of,
}


def one_hot(labels: Sequence[Sequence[Any]], classes: dict[Any, int]) -> Any:
    from scipy import sparse  # the self-test runs without SciPy

    columns = [classes[name] for names in labels for name in names]
    starts = np.cumsum([0, *map(len, labels)])
    return sparse.csr_array((np.ones(len(columns)), columns, starts), shape=(len(labels), len(classes)))


@dataclass(frozen=True)
class Classes(Outcomes):
    """A row's label and its prediction are sorted tuples of class names."""

    sure_metric = "accuracy"
    names: list[str]
    multi_label: bool = False
    rare_label: str | None = None

    def relabelled(self, rename: Callable[[str], str | None]) -> Self:
        renamed = {guess: tuple(sorted(set(filter(None, map(rename, guess))))) for guess in set(self.guess)}
        return replace(self, guess=[renamed[guess] for guess in self.guess])

    def differs_from(self, other: Self, metric: str) -> NDArray[np.bool_]:
        return np.array([own != theirs for own, theirs in zip(self.guess, other.guess, strict=True)])

    def plain(self, value: tuple[str, ...]) -> str | list[str]:
        return list(value) if self.multi_label else value[0]

    def numbered(self, value: tuple[str, ...]) -> int | list[int]:
        if self.multi_label:
            return [int(name in value) for name in self.names]
        if self.rare_label:
            return int(value[0] == self.rare_label)
        return self.names.index(value[0]) if value[0] in self.names else len(self.names)

    def terms(self, metric: str, models: Sequence[Self]) -> Any:
        ones = np.ones((len(self.rows), 1))
        if metric == "accuracy":
            return np.column_stack([ones, self.row_scores(metric)])
        from scipy import sparse

        # A model may know classes that the data lacks.
        guessed = sorted({name for each in models for guess in set(each.guess) for name in guess})
        classes = {name: index for index, name in enumerate(dict.fromkeys([*self.names, *guessed]))}
        true, predicted = one_hot(self.truth, classes), one_hot(self.guess, classes)
        return sparse.hstack([sparse.csr_array(ones), true * predicted, predicted, true])

    def value(self, metric: str, sums: Array) -> Array:
        if metric == "f1":
            return _class_f1(sums)[:, self.names.index(self.rare_label) if self.rare_label else 1]
        return _VALUES[metric](sums)

    def row_scores(self, metric: str) -> Array:
        return np.array([true == guess for true, guess in zip(self.truth, self.guess, strict=True)], float)

    def is_a_share(self, metric: str) -> bool:
        return metric == "accuracy"

    def describe(self, value: tuple[str, ...]) -> str:
        return ", ".join(value) if value or self.multi_label else "(a dropped class)"

    def constant(self, labels: list[Any]) -> Self:
        """Return the outcomes of always giving the most common of these labels."""
        return replace(self, guess=[max(sorted(set(labels)), key=Counter(labels).__getitem__)] * len(self.rows))

    def per_class(self) -> dict[str, ClassFigures]:
        counts = (each[0].tolist() for each in _counts(self.terms("f1", [self]).sum(axis=0)[None]))
        return {
            name: ClassFigures(
                rows=int(true),
                precision=hits / guessed if guessed else None,
                recall=hits / true if true else None,
                f1=2 * hits / (guessed + true) if guessed + true else None,
            )
            for name, hits, guessed, true in zip(self.names, *counts, strict=False)
        }


def _standardised(values: Array, ranked: bool) -> Array:
    if ranked:
        _, places, ties = np.unique(values, return_inverse=True, return_counts=True)
        values = (np.cumsum(ties) - (ties - 1) / 2)[places]
    return (values - values.mean()) / values.std() if np.ptp(values) else np.zeros_like(values)


class Numbers(Outcomes):
    sure_metric = "rmse"

    def terms(self, metric: str, models: Sequence[Self]) -> Array:
        ones = np.ones(len(self.rows))
        errors = -self.row_scores(metric)
        if metric in ("rmse", "mae"):
            return np.column_stack([ones, errors**2 if metric == "rmse" else errors])
        x, y = (_standardised(np.array(each, float), metric == "spearmanr") for each in (self.truth, self.guess))
        return np.column_stack([ones, x, y, x * x, y * y, x * y])

    def value(self, metric: str, sums: Array) -> Array:
        return _VALUES[metric](sums)

    def row_scores(self, metric: str) -> Array:
        return np.asarray(-np.abs(np.subtract(self.guess, self.truth)), dtype=float)

    def constant(self, labels: list[Any]) -> Self:
        """Return the outcomes of always giving the mean of these labels."""
        return replace(self, guess=[fmean(labels)] * len(self.rows))


def _unevenness(counts: list[int]) -> float:
    return max(counts) / min(filter(None, counts), default=1)


def with_own_metrics(info: DatasetInfo, audit: Audit) -> DatasetInfo:
    """Choose the metrics of a user's rows, the deciding one first, by the most uneven of their splits."""
    if not info.labels:
        return info.model_copy(update={"metrics": ["rmse", "mae", "pearson", "spearmanr"]})
    if info.multi_label:
        return info.model_copy(update={"metrics": ["macro_f1", "accuracy", "micro_f1"]})
    overall = [sum(each) for each in zip(*audit.classes.values(), strict=True)]
    large = [each for each in audit.classes.values() if sum(each) >= _FEWEST_ROWS_TO_TELL]
    counts = max([overall, *large], key=_unevenness)
    metrics = ["macro_f1", "accuracy"] if _unevenness(counts) >= _UNEVEN else ["accuracy", "macro_f1"]
    if len(info.labels) != 2:
        return info.model_copy(update={"metrics": metrics})
    return info.model_copy(update={"metrics": [*metrics, "f1"], "rare_label": info.labels[counts[1] <= counts[0]]})


def outcomes_of(
    schema: DatasetSchema, rows: list[int], texts: list[str], truth: list[Any], guess: list[Any]
) -> Classes | Numbers:
    if schema.labels:
        return Classes(rows, texts, truth, guess, schema.labels, schema.multi_label, schema.rare_label)
    return Numbers(rows, texts, truth, guess)
