"""How alike texts are, by the runs of characters that they share. It needs no model, and so suits every kind."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHARACTERS = 1000
_MOST_KNOWN = 10_000
_ROWS_AT_ONCE = 500
_NEIGHBOURS = 3


def sample(count: int, most: int) -> list[int]:
    """Return the places of a seeded sample, in their order."""
    return sorted(np.random.RandomState(0).permutation(count)[:most].tolist())


def vectors_of(texts: list[str]) -> Any:
    """Return sparse rows of length 1. Rare runs get no extra weight, since those are mostly names."""
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer  # which is slow to load

    counter = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 4), alternate_sign=False, norm=None)
    counts = counter.transform([text[:_CHARACTERS] for text in texts])
    return TfidfTransformer(use_idf=False, sublinear_tf=True).fit_transform(counts)


def distances(vectors: Any, known: list[str]) -> NDArray[np.float64]:
    """Return how far each is from its nearest known texts: 0 for the same, and 1 if they share nothing."""
    by_feature = vectors_of([known[place] for place in sample(len(known), _MOST_KNOWN)]).T.tocsr()
    nearest = []
    for start in range(0, vectors.shape[0], _ROWS_AT_ONCE):
        likeness = (vectors[start : start + _ROWS_AT_ONCE] @ by_feature).toarray()
        nearest.append(np.sort(likeness)[:, -_NEIGHBOURS:].mean(axis=1))
    return np.asarray(1 - np.concatenate(nearest)).clip(0, 1)
