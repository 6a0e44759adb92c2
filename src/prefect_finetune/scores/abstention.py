"""The confidence below which a model gives no answer, so that its answers are right as often as asked."""

import math
from dataclasses import dataclass, replace
from itertools import compress, takewhile
from typing import Self

import numpy as np
from numpy.typing import NDArray

from prefect_finetune.scores.outcomes import Array, Outcomes, WeightedMean

COVERAGE = "coverage"
NEVER = 1.01
"""The threshold of a model that answers no row."""
_STARTS = 3
_RISK = 0.05 / _STARTS
_STEPS = 40


def fewest_rows(target: float) -> int:
    """Return how many rows show this accuracy if all of them are right."""
    return math.ceil(math.log(_RISK) / math.log(target))


def fit_threshold(confidences: Array, right: NDArray[np.bool_], target: float) -> float:
    """Return the lowest threshold at which these rows show the accuracy, with 95% confidence.

    Taking the lowest at which they merely reach it would miss the target half of the time. So thresholds are tested
    from high to low, with an exact binomial test, until one fails: such a run of tests errs no more often than one.
    An early mistake ends a run, so there are three, which share the risk.
    """
    from scipy.special import bdtr  # the self-test runs without SciPy

    total = len(confidences)
    fewest = fewest_rows(target)
    if total < fewest:
        return NEVER
    ranked = np.sort(confidences)[::-1]

    def is_shown(count: int) -> bool:
        answered = confidences >= ranked[count - 1]
        return bool(bdtr((answered & ~right).sum(), answered.sum(), 1 - target) <= _RISK)

    stride = math.ceil(total / _STEPS)
    starts = np.geomspace(fewest, max(fewest, 0.8 * total), _STARTS).round().astype(int)
    counts = [count for start in starts for count in takewhile(is_shown, [*range(start, total, stride), total])]
    return float(ranked[max(counts) - 1]) if counts else NEVER


@dataclass(frozen=True)
class Decisions:
    """What a model does with the scored rows at a threshold."""

    outcomes: Outcomes
    confidences: Array
    min_confidence: float

    @property
    def is_answered(self) -> NDArray[np.bool_]:
        return self.confidences >= self.min_confidence

    @property
    def coverage(self) -> WeightedMean:
        rows = self.outcomes.rows
        return WeightedMean(rows, self.outcomes.texts, [1] * len(rows), self.is_answered.astype(int).tolist())

    @property
    def answers(self) -> Outcomes:
        return self.outcomes.only(set(compress(self.outcomes.rows, self.is_answered)))

    def only(self, rows: set[int]) -> Self:
        kept = [row in rows for row in self.outcomes.rows]
        return replace(self, outcomes=self.outcomes.only(rows), confidences=self.confidences[kept])

    def held_to(self, target: float) -> Self:
        """Raise the threshold until these very rows reach the accuracy, which gives the model every benefit."""
        order = np.argsort(-self.confidences, kind="stable")
        accuracies = self.outcomes.row_scores("accuracy")[order].cumsum() / np.arange(1, len(order) + 1)
        lowest = self.confidences[order][accuracies >= target].min(initial=NEVER)
        return replace(self, min_confidence=max(self.min_confidence, float(lowest)))
