"""Tests of whether new rows are like the scored ones."""

from collections import Counter

import numpy as np

from prefect_finetune.scores.outcomes import Array
from prefect_finetune.spec.references import Shift

_HIGHEST_P = 0.01
"""For each of three tests, so that like rows are flagged less than 3% of the time."""
_LEAST_GAP = 0.1
"""Enough rows make any difference significant, however little it matters."""
_DRAWS = 2000
_EDGES = np.linspace(0, 1, 11)


def _shift(gap: float, p_value: float, scored: dict[str, float], new: dict[str, float]) -> Shift:
    detected = p_value <= _HIGHEST_P and gap >= _LEAST_GAP
    return Shift(detected=detected, gap=gap, p_value=p_value, scored=scored, new=new)


def shift_in_classes(scored: list[str], new: list[str]) -> Shift:
    """A permutation test of chi-squared, which holds for classes of any size."""
    before = Counter(scored)
    after = Counter(new)
    names = [name for name, _ in (before + after).most_common()]
    counts = np.array([after[name] for name in names])
    totals = counts + [before[name] for name in names]
    expected = totals * len(new) / totals.sum()
    drawn = np.random.default_rng(0).multivariate_hypergeometric(totals, len(new), _DRAWS)
    observed, *by_chance = ((np.vstack([counts, drawn]) - expected) ** 2 / expected).sum(axis=1)
    p_value = (1 + np.sum(np.array(by_chance) >= observed - 1e-9)) / (1 + _DRAWS)
    old_shares = {name: before[name] / len(scored) for name in names}
    new_shares = {name: after[name] / len(new) for name in names}
    gap = sum(abs(new_shares[name] - old_shares[name]) for name in names) / 2
    return _shift(gap, float(p_value), old_shares, new_shares)


def _histogram(values: Array) -> dict[str, float]:
    counts, _ = np.histogram(values, _EDGES)
    return {f"{edge:.1f}": count / len(values) for edge, count in zip(_EDGES[:-1], counts, strict=True)}


def shift_in_values(scored: Array, new: Array, higher_is_worse: bool) -> Shift:
    """Kolmogorov and Smirnov's test, of values from 0 to 1.

    It looks only for a change to the worse. No scored row is a copy of a training row, whereas new ones may be.
    """
    from scipy.stats import ks_2samp

    test = ks_2samp(scored, new, alternative="greater" if higher_is_worse else "less")
    return _shift(float(test.statistic), float(test.pvalue), _histogram(scored), _histogram(new))
