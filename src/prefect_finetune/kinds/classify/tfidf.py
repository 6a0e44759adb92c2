"""The baseline that a fine-tuned classifier has to beat: TF-IDF features and a linear support vector machine."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

from prefect_finetune.scores.outcomes import Array
from prefect_finetune.scores.progress import tell_progress
from prefect_finetune.spec.folds import FOLDS

Texts = list[list[str]]
"""One list for each text column."""

_MOST_CHARACTERS = 10_000_000
_MOST_FOR_CHARACTER_FEATURES = 3_000_000
_MOST_CHARACTERS_TIMES_CLASSES = 300_000_000
_MOST_WEIGHTS = 20_000_000


def affordable_rows(texts: Texts, classes: int) -> list[int]:
    """Return all rows, or as large a seeded sample as a CPU learns from in about a minute."""
    order = np.random.RandomState(0).permutation(len(texts[0]))
    sizes = np.sum([list(map(len, column)) for column in texts], axis=0)[order].cumsum()
    count = sizes.searchsorted(min(_MOST_CHARACTERS, _MOST_CHARACTERS_TIMES_CLASSES // classes), side="right")
    return sorted(order[: max(count, 2)].tolist())


def _features(texts: Texts, classes: int) -> tuple[Any, Callable[[Texts], Any]]:
    """Return these rows' features, and how to make those of others. Characters serve scripts without spaces."""
    corpus = [text or " " for column in texts for text in column]
    vectorizer = partial(TfidfVectorizer, sublinear_tf=True, max_features=min(200_000, _MOST_WEIGHTS // classes))
    size = sum(map(len, corpus))
    has_spaces = sum(text.count(" ") for text in corpus) > size / 20
    vectorizers = [vectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\W(?<! )|^ ")] if has_spaces else []
    if size <= _MOST_FOR_CHARACTER_FEATURES or not has_spaces:
        vectorizers.append(vectorizer(analyzer="char", ngram_range=(2, 5) if has_spaces else (1, 3)))
    rows = len(texts[0])
    own = sparse.hstack([each.fit_transform(corpus) for each in vectorizers], format="csr")

    def joined(first: Any, second: Any = None) -> Any:
        if second is None:
            return first
        shared = first.multiply(second)  # a pair also gets what its texts share, and their similarity
        return sparse.hstack([first, second, shared, sparse.csr_matrix(3 * shared.sum(axis=1))], format="csr")

    def of(others: Texts) -> Any:
        return joined(*(sparse.hstack([each.transform(column) for each in vectorizers], "csr") for column in others))

    return joined(*(own[start : start + rows] for start in range(0, len(corpus), rows))), of


def _fit(features: Any, targets: Any, balanced: bool) -> Callable[[Any], Array]:
    """`targets` is [rows] of numbers, or sparse [rows, classes] of 0 and 1. The result gives a score for each."""
    if not sparse.issparse(targets):
        return Ridge().fit(features, targets).predict  # type: ignore[no-any-return]
    if targets.shape[1] == 2 and (targets.sum(axis=1) == 1).all():  # one class's machine mirrors the other's
        second = _fit(features, targets[:, [1]], balanced)
        return lambda rows: second(rows) * [-1, 1]
    weights, biases = np.zeros((features.shape[1], targets.shape[1]), np.float32), np.zeros(targets.shape[1])
    for index, column in enumerate(targets.T.tocsr()):
        marks = column.toarray().ravel()
        if len(set(marks)) == 1:
            biases[index] = 10 if marks[0] else -10
            continue
        with warnings.catch_warnings(action="ignore"):  # about stopping a little short of convergence
            machine = LinearSVC(class_weight="balanced" if balanced else None, random_state=0).fit(features, marks)
        weights[:, index] = machine.coef_[0]
        biases[index] = machine.intercept_[0]
    return lambda rows: rows @ weights + biases


def fit(texts: Texts, targets: Any, balanced: bool, folds: NDArray[np.int64]) -> tuple[Callable[[Texts], Array], Array]:
    """Return a scorer of other rows, and each of these rows' scores from a model that did not learn it."""
    tell_progress(0, f"counting the words of {len(texts[0]):,} rows for TF-IDF")
    features, features_of = _features(texts, targets.shape[1] if targets.ndim > 1 else 1)
    unseen = np.zeros(targets.shape)
    if len(set(folds)) > 1:
        for fold in set(folds):
            tell_progress((fold + 1) / (FOLDS + 2), f"fitting TF-IDF without fold {fold + 1} of {FOLDS}")
            scorer = _fit(features[folds != fold], targets[folds != fold], balanced)
            unseen[folds == fold] = scorer(features[folds == fold])
    tell_progress((FOLDS + 1) / (FOLDS + 2), "fitting TF-IDF on all rows")
    scorer = _fit(features, targets, balanced)
    return lambda others: scorer(features_of(others)), unseen
