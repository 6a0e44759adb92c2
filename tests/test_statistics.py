"""Intervals and the paired test, against scikit-learn, SciPy and seeded simulations."""

import re

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from prefect_finetune.kinds.classify.metrics import outcomes_of
from prefect_finetune.lineage.verdicts import Contest
from prefect_finetune.scores.outcomes import Rival, WeightedMean
from prefect_finetune.scores.resampling import difference, interval
from prefect_finetune.spec.outcome import Promotion
from prefect_finetune.spec.references import DatasetSchema


def outcomes(truth, guess, classes=None):
    """Classes are numbers, or rows of 0 and 1."""

    def named(values):
        if classes is None:
            return [float(value) for value in values]
        return [tuple(map(str, np.flatnonzero(each) if np.ndim(each) else [each])) for each in values]

    labels = classes and list(map(str, range(classes)))
    objective = DatasetSchema(task="text", text_columns=["text"], labels=labels, metrics=[])
    return outcomes_of(objective, list(range(len(truth))), [""] * len(truth), named(truth), named(guess))


def model(chance, truth, skill, classes):
    if classes is None:
        return outcomes(truth, truth * skill + chance.normal(size=len(truth)) * (1 - skill))
    wrong = (truth + chance.integers(1, classes, len(truth))) % classes
    return outcomes(truth, np.where(chance.random(len(truth)) < skill, truth, wrong), classes)


def promotes(metric, candidate, holder, **rules):
    rules = Promotion(promote="t", **rules)
    contest = Contest(metric, candidate, Rival("it", holder), rules.promote_confidence)
    return contest.ruling(rules.promote_margin).outcome == "promoted"


CHANCE = np.random.default_rng(0)
TWO, FIVE, SETS = (
    CHANCE.integers(2, size=(2, 90)),
    CHANCE.integers(5, size=(2, 90)),
    CHANCE.integers(2, size=(2, 90, 3)),
)
NUMBERS = (CHANCE.normal(size=(2, 90)) + CHANCE.normal(size=90)).round(1) + 1e6


@pytest.mark.parametrize(
    ("metric", "rows", "classes", "expected"),
    [
        ("accuracy", FIVE, 5, metrics.accuracy_score(*FIVE)),
        ("accuracy", SETS, 3, metrics.accuracy_score(*SETS)),
        ("f1", TWO, 2, metrics.f1_score(*TWO)),
        ("macro_f1", FIVE, 7, metrics.f1_score(*FIVE, average="macro")),
        ("macro_f1", SETS, 3, metrics.f1_score(*SETS, average="macro")),
        ("micro_f1", SETS, 3, metrics.f1_score(*SETS, average="micro")),
        ("matthews_correlation", FIVE, 5, metrics.matthews_corrcoef(*FIVE)),
        ("pearson", NUMBERS, None, stats.pearsonr(*NUMBERS).statistic),
        ("spearmanr", NUMBERS, None, stats.spearmanr(*NUMBERS).statistic),
        ("rmse", NUMBERS, None, metrics.root_mean_squared_error(*NUMBERS)),
        ("mae", NUMBERS, None, metrics.mean_absolute_error(*NUMBERS)),
    ],
)
def test_each_metric_is_the_usual_librarys(metric, rows, classes, expected):
    own = outcomes(*rows, classes)
    found, (low, high) = difference(metric, own, own), interval(metric, own)
    assert own.score(metric) == pytest.approx(expected, abs=1e-8)
    assert found.candidate == pytest.approx(expected, abs=1e-8)
    assert found.interval == (0, 0)
    assert found.p_value == 1
    assert low < expected < high


@pytest.mark.parametrize(("rows", "classes"), [(FIVE, 7), (SETS, 3)])
def test_the_figures_by_class_are_scikit_learns(rows, classes):
    expected = metrics.precision_recall_fscore_support(*rows, labels=range(classes), zero_division=np.nan)
    found = [
        [each.precision, each.recall, each.f1, each.rows] for each in outcomes(*rows, classes).per_class().values()
    ]
    np.testing.assert_allclose(np.array(found, dtype=float).T, expected)


def test_a_language_models_loss_is_weighted_by_tokens():
    own = WeightedMean([0, 1], ["", ""], [1, 3], [4, 2])
    assert difference("loss", own, own).candidate == 2.5


@pytest.mark.parametrize(("right", "rows"), [(341, 408), (0, 1), (1, 1), (0, 7), (1, 7), (7, 7), (9_999, 10_000)])
def test_an_accuracys_interval_is_scipys_wilson_interval(right, rows):
    low, high = interval("accuracy", outcomes([1] * rows, [1] * right + [0] * (rows - right), 2))
    assert (low, high) == pytest.approx(stats.binomtest(right, rows).proportion_ci(method="wilson"), rel=1e-12, abs=0)
    assert low <= right / rows <= high <= 1


def test_on_mrpcs_408_rows_the_interval_is_about_3_6_points_either_way():
    low, high = interval("accuracy", outcomes([1] * 408, [1] * 341 + [0] * 67, 2))
    assert (high - low) / 2 == pytest.approx(0.036, abs=0.0005)


def test_the_bootstrap_agrees_with_scipys():
    def f1(truth, guess, axis):
        return 2 * (truth * guess).sum(axis) / (truth + guess).sum(axis)

    theirs = stats.bootstrap(tuple(TWO), f1, paired=True, method="percentile", rng=0).confidence_interval
    assert interval("f1", outcomes(*TWO, 2)) == pytest.approx(theirs, abs=0.01)


def test_a_perfect_score_is_not_called_certain():
    perfect = outcomes([0, 1] * 5, [0, 1] * 5, 2)
    assert interval("accuracy", perfect) == pytest.approx((0.7225, 1), abs=1e-4)
    assert interval("micro_f1", perfect) is None


@pytest.mark.parametrize(("gained", "lost"), [(5, 0), (6, 0), (20, 10), (3, 9)])
def test_the_swap_test_of_accuracy_is_mcnemars(gained, lost):
    own, other = [1] * gained + [0] * lost + [1] * 100, [0] * gained + [1] * lost + [1] * 100
    pair = [outcomes([1] * len(own), guess, 2) for guess in (own, other)]
    exact = stats.binomtest(gained, gained + lost, alternative="greater").pvalue
    assert difference("accuracy", *pair).p_value == pytest.approx(exact, abs=0.006)
    assert promotes("accuracy", *pair) == (exact <= 0.025)


@pytest.mark.parametrize(
    ("metric", "classes", "rows", "confidence", "rounds"),
    [
        ("accuracy", 2, 408, 0.95, 600),
        ("accuracy", 2, 25, 0.95, 600),
        ("f1", 2, 408, 0.8, 200),
        ("pearson", None, 15, 0.8, 150),
    ],
)
def test_an_equally_good_model_wins_no_more_often_than_stated(metric, classes, rows, confidence, rounds):
    chance, wins = np.random.default_rng(1), 0
    for _ in range(rounds):
        truth = chance.integers(classes, size=rows) if classes else chance.normal(size=rows)
        pair = [model(chance, truth, 0.85, classes) for _ in range(2)]
        wins += promotes(metric, *pair, promote_confidence=confidence)
    # An exact test wins at the stated rate itself, so the count is held to that rate's own 99th percentile.
    assert 0 < wins <= stats.binom.ppf(0.99, rounds, (1 - confidence) / 2)


@pytest.mark.parametrize(("metric", "classes"), [("accuracy", 2), ("macro_f1", 4), ("spearmanr", None), ("rmse", None)])
def test_a_clearly_better_model_wins_and_a_worse_one_does_not(metric, classes):
    chance = np.random.default_rng(2)
    truth = chance.integers(classes, size=408) if classes else chance.normal(size=408)
    good, poor = (model(chance, truth, skill, classes) for skill in (0.9, 0.7))
    assert promotes(metric, good, poor)
    assert not promotes(metric, poor, good)
    assert not promotes(metric, good, poor, promote_margin=0.5)


@pytest.mark.parametrize("guess", [[2.0] * 50, [float("nan")] + [1.0] * 49])
def test_an_undefined_score_is_refused_even_against_a_bad_holder(guess):
    truth = np.arange(50)
    ruling = Contest("pearson", outcomes(truth, guess), Rival("it", outcomes(truth, -truth))).ruling()
    assert ruling.as_json() == {"outcome": "rejected", "metric": "pearson", "reason": "its pearson is undefined"}


def test_copies_of_a_row_are_no_more_evidence_than_the_row():
    def outcomes(right, copies):
        marks = [int(row < right) for row in range(20) for _ in range(copies)]
        return WeightedMean(list(range(len(marks))), [""] * len(marks), [1] * len(marks), marks)

    families = {row: row // 10 for row in range(200)}
    assert interval("right", outcomes(9, 10), families) == pytest.approx(interval("right", outcomes(9, 1)))
    copied = difference("right", outcomes(9, 10), outcomes(5, 10), families=families)
    assert copied.p_value == pytest.approx(1 / 16, abs=0.01)
    assert not copied.exceeds(0)
    assert difference("right", outcomes(9, 10), outcomes(5, 10)).exceeds(0)


def accuracy_ruling(gained, lost, same):
    rows = gained + lost + same
    own = WeightedMean(list(range(rows)), [""] * rows, [1] * rows, [1.0] * gained + [0.0] * lost + [1.0] * same)
    rival = WeightedMean(list(range(rows)), [""] * rows, [1] * rows, [0.0] * gained + [1.0] * (lost + same))
    return Contest("exact_match", own, Rival("the current model", rival)).ruling()


def test_a_lead_on_too_few_rows_is_explained_with_the_rows_that_would_decide():
    ruling = accuracy_ruling(gained=5, lost=0, same=55)
    assert ruling.outcome == "rejected"
    assert ruling.interval[0] > 0
    assert ruling.reason.startswith("it leads the current model, but too few of the 60 rows differ to rule out chance")
    assert "which takes p of at most 0.025" in ruling.reason


@pytest.mark.parametrize(("gained", "lost", "same"), [(5, 0, 55), (12, 8, 180), (30, 22, 356)])
def test_the_advised_number_of_rows_shows_the_same_lead(gained, lost, same):
    advised = int(re.search(r"about ([\d,]+) rows", accuracy_ruling(gained, lost, same).reason)[1].replace(",", ""))
    growth = advised / (gained + lost + same)
    assert accuracy_ruling(*(round(growth * count) for count in (gained, lost, same))).promoted
    assert not accuracy_ruling(*(round(growth / 4 * count) for count in (gained, lost, same))).promoted
