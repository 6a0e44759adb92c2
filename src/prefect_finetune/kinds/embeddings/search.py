"""A split as a search: its distinct queries, its corpus, which documents each should find, and two baselines."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy  # which loads scipy.sparse on first use
from numpy.typing import NDArray

from prefect_finetune.scores.overlap import words_of

Indices = NDArray[np.int64]
Similarity = Callable[[Indices, Indices], NDArray[Any]]
"""From entries of queries and of documents, to [queries, documents]."""
QUERY, POSITIVE, NEGATIVE = range(3)
METRICS = ("ndcg_at_10", "mrr", "recall_at_10")
_K1, _B = 1.2, 0.75
_TOP = 10
_GAINS = 1 / np.log2(np.arange(_TOP) + 2)
_SCORES_AT_ONCE = 2**24


def _partners(classes: list[str | None]) -> dict[int, int]:
    """Give each row another of its class, so that every row is one row's partner. A lone row gets itself."""
    members = defaultdict[str | None, list[int]](list)
    for row in np.random.RandomState(0).permutation(len(classes)).tolist():
        members[classes[row]].append(row)
    return {row: rows[place - 1] for rows in members.values() for place, row in enumerate(rows)}


@dataclass(frozen=True)
class Search:
    """It has an entry for each text of each row: the query, the positive, and then any negatives."""

    rows: Indices
    roles: Indices
    texts: Indices
    """The same number for texts that differ only in case or spacing."""
    groups: Indices
    """The same number for the rows of one query, or of one class. Those share their positives."""

    @classmethod
    def of(cls, queries: list[str], labels: list[dict[str, Any]]) -> tuple[Self, list[str]]:
        """Also returns each entry's text."""
        partners = _partners([label["class"] for label in labels])
        numbers = dict[Any, int]()
        entries, texts = [], []

        def number(text: str, is_class: bool = False) -> int:
            return numbers.setdefault((" ".join(text.casefold().split()), is_class), len(numbers))

        for row, (query, label) in enumerate(zip(queries, labels, strict=True)):
            own = [query, label["positive"] or queries[partners[row]], *(label["negatives"] or ())]
            group = number(label["class"] or query, bool(label["class"]))
            entries += [(row, min(place, NEGATIVE), number(text), group) for place, text in enumerate(own)]
            texts += own
        return cls(*np.array(entries, dtype=np.int64).T), texts

    @cached_property
    def _positives(self) -> Any:
        own = self.roles == POSITIVE
        size = max(self.texts.max(), self.groups.max()) + 1
        return scipy.sparse.csr_array((np.ones(own.sum(), bool), (self.groups[own], self.texts[own])), (size, size))

    def judge(self, queries: Indices, documents: Indices) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return [queries, documents] twice: whether each is relevant, and whether it is the query's own text."""
        relevant = self._positives[self.groups[queries]][:, self.texts[documents]].toarray()
        return relevant, self.texts[queries, None] == self.texts[documents]

    def distinct(self, entries: Indices) -> tuple[Indices, Indices]:
        """Return the queries and the corpus among these entries."""
        queries, documents = entries[self.roles[entries] == QUERY], entries[self.roles[entries] != QUERY]
        firsts = np.unique(np.column_stack([self.groups, self.texts])[queries], axis=0, return_index=True)[1]
        return queries[np.sort(firsts)], documents[np.sort(np.unique(self.texts[documents], return_index=True)[1])]

    def run(self, entries: Indices, score: Similarity) -> dict[str, list[Any]]:
        """Return columns with a line for each query that has something to find.

        A query never finds its own text, and a document that ties with a relevant one ranks above it.
        """
        queries, corpus = self.distinct(entries)
        names = ("query", "wanted", "found", "rank", *METRICS)
        lines = []
        size = max(1, _SCORES_AT_ONCE // len(corpus))
        for part in np.split(queries, range(size, len(queries), size)):
            for query, scores, relevant, own in zip(part, score(part, corpus), *self.judge(part, corpus), strict=True):
                wanted = np.flatnonzero(relevant & ~own)
                if not wanted.size:
                    continue
                wanted = wanted[np.argsort(-scores[wanted], kind="stable")]
                others = np.where(relevant | own, -np.inf, scores)
                ranks = np.sort(-others).searchsorted(-scores[wanted], side="right") + np.arange(1, len(wanted) + 1)
                top = ranks[ranks <= _TOP]
                best = wanted[0] if ranks[0] == 1 else others.argmax()
                figures = _GAINS[top - 1].sum() / _GAINS[: len(wanted)].sum(), 1 / ranks[0], len(top) / len(wanted)
                lines.append((query, corpus[wanted[0]], corpus[best], ranks[0], *figures))
        return {name: [line[place] for line in lines] for place, name in enumerate(names)}


def bm25(texts: list[str], corpus: Indices) -> Similarity:
    """Okapi BM25, with Lucene's weights and usual constants. `corpus` and the queries are indices of `texts`."""
    from sklearn.feature_extraction.text import CountVectorizer

    counts = CountVectorizer(analyzer=lambda text: words_of(text) or [text], dtype=np.float64).fit_transform(texts)
    weights = counts[corpus].tocoo()
    lengths = np.asarray(weights.sum(axis=1)).ravel()
    holders = weights.getnnz(axis=0)
    rarity = np.log(1 + (len(corpus) - holders + 0.5) / (holders + 0.5))
    weights.data *= rarity[weights.col] / (weights.data + _K1 * (1 - _B + _B * lengths[weights.row] / lengths.mean()))
    return lambda queries, _: (counts[queries] @ weights.T).toarray()


def at_random(texts: list[str], corpus: Indices) -> Similarity:
    chance = np.random.RandomState(0)
    return lambda queries, documents: chance.random_sample((len(queries), len(documents)))
