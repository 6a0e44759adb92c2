"""Every metric as a function of sums over rows, so that thousands of resamples are one matrix product."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from prefect_finetune.scores.outcomes import Outcomes

Array = NDArray[np.float64]


def _ratio(above: Array, below: Array) -> Array:
    return np.divide(above, below, out=np.zeros_like(above), where=below > 0)


def _mean(sums: Array) -> Array:
    return sums[:, 1] / sums[:, 0]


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


# Each takes [resamples, terms]. Where a metric is undefined, as a constant's correlation is, it gives 0.
VALUES: dict[str, Callable[[Array], Array]] = {
    "accuracy": _mean,
    "f1": lambda sums: _class_f1(sums)[:, 1],
    "macro_f1": _macro_f1,
    "micro_f1": _micro_f1,
    "matthews_correlation": _matthews,
    "pearson": _correlation,
    "spearmanr": _correlation,
    "rmse": lambda sums: np.sqrt(_mean(sums)),
    "mae": _mean,
    "loss": _mean,
    "perplexity": lambda sums: np.exp(_mean(sums).clip(max=700)),
    "rouge_l": _mean,
}


def _marks(labels: list[tuple[str, ...]], classes: dict[str, int]) -> Any:
    columns = [classes[name] for names in labels for name in names]
    starts = np.cumsum([0, *map(len, labels)])
    return sparse.csr_array((np.ones(len(columns)), columns, starts), shape=(len(labels), len(classes)))


def _standardised(values: Array, ranked: bool) -> Array:
    if ranked:
        _, places, ties = np.unique(values, return_inverse=True, return_counts=True)
        values = (np.cumsum(ties) - (ties - 1) / 2)[places]
    return (values - values.mean()) / values.std() if np.ptp(values) else np.zeros_like(values)


def _terms(metric: str, outcomes: Outcomes, classes: dict[str, int]) -> Any:
    ones = np.ones(len(outcomes.rows))
    if metric == "accuracy":
        return np.column_stack([ones, merits(metric, outcomes)])
    if outcomes.objective.labels:
        true, guessed = _marks(outcomes.truth, classes), _marks(outcomes.guess, classes)
        return sparse.hstack([sparse.csr_array(ones[:, None]), true * guessed, guessed, true])
    truth, guess = np.array(outcomes.truth, dtype=float), np.array(outcomes.guess, dtype=float)
    if outcomes.objective.is_chat:
        return np.column_stack([truth, truth * guess])
    if metric in ("rmse", "mae"):
        return np.column_stack([ones, np.abs(truth - guess) ** (2 if metric == "rmse" else 1)])
    x, y = (_standardised(each, ranked=metric == "spearmanr") for each in (truth, guess))
    return np.column_stack([ones, x, y, x * x, y * y, x * y])


def terms_of(metric: str, models: Sequence[Outcomes]) -> list[Any]:
    """For each model a sparse [rows, terms], whose columns mean the same in all."""
    names = models[0].objective.labels or []
    # A model may know classes that the data lacks.
    guessed = sorted({name for each in models for guess in set(each.guess) for name in guess}) if names else []
    classes = {name: index for index, name in enumerate(dict.fromkeys([*names, *guessed]))}
    return [sparse.csr_array(_terms(metric, each, classes)) for each in models]


def merits(metric: str, outcomes: Outcomes) -> Array:
    """How well each row went. Higher is better."""
    if outcomes.objective.labels:
        return np.array([true == guess for true, guess in zip(outcomes.truth, outcomes.guess, strict=True)], float)
    guess = np.array(outcomes.guess, dtype=float)
    if outcomes.objective.is_chat:
        return guess if metric == "rouge_l" else -guess
    errors: Array = np.abs(guess - np.array(outcomes.truth, dtype=float))
    return -errors


def is_defined(metric: str, outcomes: Outcomes) -> bool:
    if not outcomes.rows or not np.isfinite(merits(metric, outcomes)).all():
        return False
    if VALUES[metric] is _correlation:
        return len(set(outcomes.truth)) > 1 and len(set(outcomes.guess)) > 1
    return metric != "macro_f1" or any([*outcomes.truth, *outcomes.guess])
