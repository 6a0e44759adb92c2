"""What a model gave for each scored row. A metric is a function of sums over rows, so resampling is one product."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from prefect_finetune.spec.references import direction

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Outputs:
    rows: list[int]
    texts: list[str]
    truth: list[Any]
    guess: list[Any]

    def only(self, rows: Container[int]) -> Self:
        keep = [row in rows for row in self.rows]
        return replace(self, **{n: list(compress(getattr(self, n), keep)) for n in ("rows", "texts", "truth", "guess")})

    def relabelled(self, rename: Callable[[str], str | None]) -> Self:
        """Return the outputs with other names for the classes that the model gave. None removes one."""
        return self

    def plain(self, value: Any) -> Any:
        """Return a label or a prediction as a user's own metric gets it."""
        return value

    def numbered(self, value: Any) -> Any:
        """The same, but with a class as its number."""
        return self.plain(value)


class Outcomes(Outputs, ABC):
    most_draws: ClassVar[int] = 10_000
    """The resamples that an interval or a test can afford."""
    sure_metric: ClassVar[str | None] = None
    """One that is defined even for a constant answer."""

    @abstractmethod
    def terms(self, metric: str, models: Sequence[Self]) -> Any:
        """Return [rows, terms], dense or sparse. Its columns mean the same for all of `models`."""

    @abstractmethod
    def value(self, metric: str, sums: Array) -> Array:
        """Return the metric of each line of summed terms, and NaN where it is undefined: [resamples]."""

    @abstractmethod
    def row_scores(self, metric: str) -> Array:
        """Return how well each row went. Higher is better."""

    def differs_from(self, other: Self, metric: str) -> NDArray[np.bool_]:
        """Return the rows on which two forms of one model differ by more than rounding."""
        return ~np.isclose(self.row_scores(metric), other.row_scores(metric), 1e-2, 1e-3)

    def is_defined(self, metric: str) -> bool:
        return self.score(metric) is not None

    def usable_metric(self, metric: str) -> str:
        """Return this metric or, if it is undefined here as a constant's correlation is, the sure one."""
        return metric if self.is_defined(metric) else self.sure_metric or metric

    def is_a_share(self, metric: str) -> bool:
        """Whether the metric is the share of rows that passed."""
        return False

    def score(self, metric: str) -> float | None:
        if not self.rows:
            return None
        score = float(self.value(metric, self.terms(metric, [self]).sum(axis=0)[None])[0])
        return score if math.isfinite(score) else None

    def describe(self, value: Any) -> str:
        return f"{value:.4g}"

    def label(self, row: int) -> str | None:
        return self.describe(self.truth[row])


def on_shared_rows(own: Outcomes, other: Outcomes) -> tuple[Outcomes, Outcomes]:
    if own.rows == other.rows:
        return own, other
    return own.only(set(other.rows)), other.only(set(own.rows))


class Rival(NamedTuple):
    name: str
    outcomes: Outcomes


class WeightedMean(Outcomes):
    """Each row has a figure of its own in `guess`, and its weight in `truth`."""

    def terms(self, metric: str, models: Sequence[Self]) -> Array:
        return np.column_stack([self.truth, np.multiply(self.truth, self.guess)]).astype(float)

    def value(self, metric: str, sums: Array) -> Array:
        return np.exp(mean_of(sums).clip(max=700)) if metric == "perplexity" else mean_of(sums)

    def row_scores(self, metric: str) -> Array:
        return np.asarray(direction(metric) * np.array(self.guess), dtype=float)

    def is_a_share(self, metric: str) -> bool:
        return set(self.truth) == {1} and set(self.guess) <= {0, 1} and metric != "perplexity"

    def label(self, row: int) -> None:
        return None


def ratio(above: Array, below: Array) -> Array:
    """NaN where there is nothing to divide by."""
    return np.divide(above, below, out=np.full_like(above, np.nan), where=below > 0)


def mean_of(sums: Array) -> Array:
    """Return the mean, from summed terms that are a weight and a weighted figure."""
    return sums[:, 1] / sums[:, 0]
