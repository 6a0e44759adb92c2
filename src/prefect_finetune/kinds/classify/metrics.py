"""The metrics of classes and of numbers. Scores, intervals and the gate all come from here."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np
import scipy  # which loads scipy.sparse on first use

from prefect_finetune.kinds.classify.records import ClassFigures
from prefect_finetune.scores.outcomes import Array, Outcomes, mean_of
from prefect_finetune.spec.references import DatasetSchema


def _ratio(above: Array, below: Array) -> Array:
    return np.divide(above, below, out=np.zeros_like(above), where=below > 0)


def _counts(sums: Array) -> list[Array]:
    """Hits, guesses and labels, each [resamples, classes]."""
    return np.split(sums[:, 1:], 3, axis=1)


def _class_f1(sums: Array) -> Array:
    hits, guessed, true = _counts(sums)
    return _ratio(2 * hits, guessed + true)


def _macro_f1(sums: Array) -> Array:
    _, guessed, true = _counts(sums)
    return _ratio(_class_f1(sums).sum(axis=1), (guessed + true > 0).sum(axis=1))


def _micro_f1(sums: Array) -> Array:
    hits, guessed, true = (each.sum(axis=1) for each in _counts(sums))
    return _ratio(2 * hits, guessed + true)


def _matthews(sums: Array) -> Array:
    rows, (hits, guessed, true) = sums[:, 0], _counts(sums)
    spread = (rows**2 - (guessed**2).sum(axis=1)) * (rows**2 - (true**2).sum(axis=1))
    return _ratio(hits.sum(axis=1) * rows - (guessed * true).sum(axis=1), np.sqrt(spread))


def _correlation(sums: Array) -> Array:
    x, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
    spread = (xx - x * x) * (yy - y * y)
    return _ratio(xy - x * y, np.sqrt(spread * (spread > 1e-12)))


# F1 is that of the data's second label, as in GLUE. Macro F1 is over the classes that occur or are predicted.
# With several labels a row, accuracy counts the rows that have all of them right.
_VALUES: dict[str, Callable[[Array], Array]] = {
    "accuracy": mean_of,
    "f1": lambda sums: _class_f1(sums)[:, 1],
    "macro_f1": _macro_f1,
    "micro_f1": _micro_f1,
    "matthews_correlation": _matthews,
    "pearson": _correlation,
    "spearmanr": _correlation,
    "rmse": lambda sums: np.sqrt(mean_of(sums)),
    "mae": mean_of,
}


def one_hot(labels: Sequence[Sequence[Any]], classes: dict[Any, int]) -> Any:
    columns = [classes[name] for names in labels for name in names]
    starts = np.cumsum([0, *map(len, labels)])
    return scipy.sparse.csr_array((np.ones(len(columns)), columns, starts), shape=(len(labels), len(classes)))


@dataclass(frozen=True)
class Classes(Outcomes):
    """A row's label and its prediction are sorted tuples of class names."""

    names: list[str]
    multi_label: bool = False

    def plain(self, value: tuple[str, ...]) -> str | list[str]:
        return list(value) if self.multi_label else value[0]

    def terms(self, metric: str, models: Sequence[Self]) -> Any:
        ones = np.ones((len(self.rows), 1))
        if metric == "accuracy":
            return np.column_stack([ones, self.row_scores(metric)])
        # A model may know classes that the data lacks.
        guessed = sorted({name for each in models for guess in set(each.guess) for name in guess})
        classes = {name: index for index, name in enumerate(dict.fromkeys([*self.names, *guessed]))}
        true, predicted = one_hot(self.truth, classes), one_hot(self.guess, classes)
        return scipy.sparse.hstack([scipy.sparse.csr_array(ones), true * predicted, predicted, true])

    def value(self, metric: str, sums: Array) -> Array:
        return _VALUES[metric](sums)

    def row_scores(self, metric: str) -> Array:
        return np.array([true == guess for true, guess in zip(self.truth, self.guess, strict=True)], float)

    def is_defined(self, metric: str) -> bool:
        return bool(self.rows) and (metric != "macro_f1" or any([*self.truth, *self.guess]))

    def is_a_share(self, metric: str) -> bool:
        return metric == "accuracy"

    def describe(self, value: tuple[str, ...]) -> str:
        return ", ".join(value)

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
    def terms(self, metric: str, models: Sequence[Self]) -> Array:
        ones, errors = np.ones(len(self.rows)), -self.row_scores(metric)
        if metric in ("rmse", "mae"):
            return np.column_stack([ones, errors**2 if metric == "rmse" else errors])
        x, y = (_standardised(np.array(each, float), metric == "spearmanr") for each in (self.truth, self.guess))
        return np.column_stack([ones, x, y, x * x, y * y, x * y])

    def value(self, metric: str, sums: Array) -> Array:
        return _VALUES[metric](sums)

    def row_scores(self, metric: str) -> Array:
        return np.asarray(-np.abs(np.subtract(self.guess, self.truth)), dtype=float)

    def is_defined(self, metric: str) -> bool:
        varies = len(set(self.truth)) > 1 and len(set(self.guess)) > 1
        return super().is_defined(metric) and (varies or _VALUES[metric] is not _correlation)

    def constant(self, labels: list[Any]) -> Self:
        """Return the outcomes of always giving the mean of these labels."""
        return replace(self, guess=[fmean(labels)] * len(self.rows))


def outcomes_of(
    schema: DatasetSchema, rows: list[int], texts: list[str], truth: list[Any], guess: list[Any]
) -> Classes | Numbers:
    if schema.labels:
        return Classes(rows, texts, truth, guess, schema.labels, schema.multi_label)
    return Numbers(rows, texts, truth, guess)
