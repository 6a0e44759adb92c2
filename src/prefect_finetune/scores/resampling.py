"""Intervals and paired tests. The draws are seeded, so asking again gives the same answer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse on first use

from prefect_finetune.scores.outcomes import Array, Outcomes
from prefect_finetune.spec.references import direction

Families = Mapping[int, int] | None
"""Each row's family. Copies are one piece of evidence, so they are drawn, and swapped, together."""
CONFIDENCE = 0.95
_INTERVAL_DRAWS = 2000
_VALUES_AT_ONCE = 2**22


def _members(outcomes: Outcomes, families: Families) -> Any:
    """Return [families, rows], with a 1 where the row is of that family."""
    rows = np.arange(len(outcomes.rows))
    if families is None:
        return scipy.sparse.eye_array(len(rows), format="csr")
    _, family = np.unique(np.array([families[row] for row in outcomes.rows], np.uint64), return_inverse=True)
    return scipy.sparse.csr_array((np.ones(len(rows)), (family, rows)))


class _Rows:
    """Rows with equal terms are drawn as one, so that a million classified rows cost no more than a hundred."""

    def __init__(self, metric: str, families: Families, *models: Outcomes) -> None:
        self.value = partial(models[0].value, metric)
        self.rng = np.random.default_rng(0)
        members = _members(models[0], families)
        terms = [members @ scipy.sparse.csr_array(each.terms(metric, models)) for each in models]
        both = scipy.sparse.hstack(terms)
        hashes = both @ self.rng.random(both.shape[1])
        _, first, self.counts = np.unique(hashes, return_index=True, return_counts=True)
        self.terms = [each[first] for each in terms]
        self.sums = [self.counts[None].astype(float) @ each for each in self.terms]

    def _in_parts(self, total: int, draw: Callable[[int], Any]) -> Iterator[Array]:
        size = max(1, _VALUES_AT_ONCE // max(self.terms[0].shape))
        return (draw(min(size, total - done)).astype(float) for done in range(0, total, size))

    def bootstrap(self, total: int) -> Array:
        """[models, draws], on the same resamples."""
        rows = self.counts.sum()
        parts = self._in_parts(total, lambda size: self.rng.multinomial(rows, self.counts / rows, size))
        return np.hstack([[self.value(weights @ each) for each in self.terms] for weights in parts])

    def swapped(self, total: int) -> Array:
        """The difference between two models, with a coin deciding for each row which output is whose."""
        parts = self._in_parts(total, lambda size: self.rng.binomial(self.counts, 0.5, (size, len(self.counts))))
        shifts = (swaps @ (self.terms[1] - self.terms[0]) for swaps in parts)
        return np.hstack([self.value(self.sums[0] + shift) - self.value(self.sums[1] - shift) for shift in shifts])


def _ends(draws: Array, confidence: float) -> tuple[float, float]:
    """A resample on which the metric is undefined says nothing."""
    low, high = np.nanquantile(draws, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)


def _wilson(right: float, rows: float) -> tuple[float, float]:
    """SciPy has this too, but its statistics take most of a second to load."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    margin = z * (right * (rows - right) / rows + z**2 / 4) ** 0.5
    centre = right + z**2 / 2
    low = (centre - margin) / (rows + z**2) if right else 0.0
    high = (centre + margin) / (rows + z**2) if right < rows else 1.0
    return low, high


def interval(metric: str, outcomes: Outcomes, families: Families = None) -> tuple[float, float] | None:
    """Return the 95% interval, or None where resampling shows no spread, which is not the same as certainty."""
    if not outcomes.is_defined(metric):
        return None
    if outcomes.is_a_share(metric):
        sizes = _members(outcomes, families).sum(axis=1)
        rows = float(sizes.sum() ** 2 / (sizes**2).sum())  # Kish's effective number
        return _wilson(float(np.abs(outcomes.row_scores(metric)).mean()) * rows, rows)
    (drawn,) = _Rows(metric, families, outcomes).bootstrap(min(_INTERVAL_DRAWS, outcomes.most_draws))
    low, high = _ends(drawn, CONFIDENCE)
    return (low, high) if high - low > 1e-12 else None


@dataclass(frozen=True)
class Difference:
    """A candidate's difference from its rival, in the metric's own units."""

    metric: str
    candidate: float
    rival: float
    interval: tuple[float, float]
    p_value: float
    """The chance of a lead at least this large, if the two were equally good."""
    confidence: float

    @property
    def gap(self) -> float:
        return self.candidate - self.rival

    @property
    def least_gain(self) -> float:
        return min(end * direction(self.metric) for end in self.interval)

    @property
    def is_clear_loss(self) -> bool:
        return max(end * direction(self.metric) for end in self.interval) < 0

    @property
    def highest_p(self) -> float:
        return (1 - self.confidence) / 2

    def growth_to_exceed(self, margin: float) -> float | None:
        """Return how many times the rows would show a lead of this size four times in five, if it is not shown yet."""
        gain = self.gap * direction(self.metric)
        if gain <= margin or self.exceeds(margin):
            return None
        quantile = NormalDist().inv_cdf
        needed = quantile(1 - self.highest_p)
        # The standard error, by whichever of the two tests is the stricter.
        error = (self.interval[1] - self.interval[0]) / (2 * needed)
        if self.least_gain > 0 and self.p_value < 0.5:
            error = max(error, gain / quantile(1 - self.p_value))
        return max(2.0, ((needed + quantile(0.8)) * error / (gain - margin)) ** 2)

    def exceeds(self, margin: float) -> bool:
        # The interval alone promotes too often when few rows differ; the swap test is exact at any size.
        return self.least_gain > margin and self.p_value <= self.highest_p


def difference(
    metric: str, candidate: Outcomes, rival: Outcomes, confidence: float = CONFIDENCE, families: Families = None
) -> Difference:
    """The metric must be defined for both."""
    rows = _Rows(metric, families, candidate, rival)
    sign = direction(metric)
    own, other = (float(rows.value(sums)[0]) for sums in rows.sums)
    drawn = rows.bootstrap(candidate.most_draws)
    swapped = rows.swapped(candidate.most_draws)
    as_large = sign * swapped >= sign * (own - other) - 1e-9 * max(abs(own), abs(other))
    p_value = (int(as_large.sum()) + 1) / (int(np.isfinite(swapped).sum()) + 1)
    return Difference(metric, own, other, _ends(drawn[0] - drawn[1], confidence), p_value, confidence)
