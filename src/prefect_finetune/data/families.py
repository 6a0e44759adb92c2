"""Families: rows that are copies or near copies of each other, or turns of one conversation.

A model that has learned one row of a family knows the others, so a family is never both trained on and scored.
Rows that a template makes are alike too, and differ from copies only in that there are many of them.
"""

import hashlib
import re
import unicodedata
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads scipy.sparse on first use
from numpy.typing import NDArray

Prints = NDArray[np.uint64]
Indices = NDArray[np.int64]

_UNSPACED = "\u0e00-\u0eff\u3041-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese, where each character counts as a word."""
_PUNCTUATION = r"!-/:-@\[-`{-~¡«»¿\u2000-\u206f\u3000-\u303f"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}{_PUNCTUATION}]+")
_APOSTROPHE = re.compile("['\u2019]")
_DIGIT = re.compile(r"\d")
_REPLY_PREFIXES = {"re", "fw", "fwd", "aw", "wg", "sv", "rv", "tr", "antw", "rt"}
_FEWEST_WORDS_BESIDE_IDS = 4
_MOST_COPIES = 20
"""More different rows than this, and than a fiftieth of all, come from a template."""
_FEWEST_SHARED_PAIRS = 10
"""Of neighbouring words. In a shorter text, one changed word makes another text."""
_PAIRS_KEPT = 128
"""Of a row. Those with the lowest hashes are a sample that a near copy shares."""
_LEAST_SHARE = 0.4
"""Of two rows' word pairs, by weight. It allows for about one changed word in five."""
_BANDS = [3] * 20 + [5] * 16
"""The number of hashes in each. The longer ones serve where the vocabulary is small and the rows are many."""
_COMPARED_AT_ONCE = 50_000
_MOST_BRANCHES = 8
"""An exchange that is in more conversations than this, or leads to more others, is a stock one, such as a greeting."""


class Content(NamedTuple):
    stored: Sequence[str]
    """The row's texts as they are stored."""
    readable: Sequence[str]
    """The same without any markup."""
    exchanges: Sequence[str] = ()
    """Of a conversation: each answer, with the message before it."""


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def fingerprint(texts: Iterable[str]) -> int:
    """The same number for texts that differ only in case or spacing."""
    return _hash("\0".join(" ".join(_folded(text).split()) for text in texts))


def _words(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        words = _WORD.findall(_APOSTROPHE.sub("", _folded(text)))
        yield from list(dropwhile(_REPLY_PREFIXES.__contains__, words)) or text.split()


def _without_ids(words: list[str]) -> list[str]:
    """A text that is mostly numbers is told apart by them."""
    others = [word for word in words if not _DIGIT.search(word)]
    return others if len(others) >= max(_FEWEST_WORDS_BESIDE_IDS, len(words) / 2) else words


def _word_pairs(words: list[str]) -> list[int]:
    pairs = {zlib.crc32(f"{first} {second}".encode()) for first, second in pairwise(["", *words, ""])}
    return sorted(pairs)[:_PAIRS_KEPT]


class _Hashes:
    """All that is kept of the rows, whose texts may not fit in memory."""

    def __init__(self, rows: Iterable[Content]) -> None:
        self.exact, self.plain, self.without_ids, self.lengths = (array("Q") for _ in range(4))
        self.pairs = array("I")
        self.pair_ends = array("q", [0])
        self.exchanges = array("Q")
        self.exchange_ends = array("q", [0])
        for row in rows:
            words = list(_words(row.readable))
            self.exact.append(fingerprint(row.stored))
            self.plain.append(_hash(" ".join(words)))
            self.without_ids.append(_hash(" ".join(_without_ids(words))))
            self.lengths.append(sum(map(len, row.stored)))
            self.pairs.extend(_word_pairs(words))
            self.pair_ends.append(len(self.pairs))
            self.exchanges.extend(fingerprint([each]) for each in row.exchanges)
            self.exchange_ends.append(len(self.exchanges))


def _neighbours(keys: NDArray[Any], most: float = np.inf) -> Indices:
    """Return [2, links]: each place with the next that has its key, unless more than `most` places have that."""
    order = np.argsort(keys, kind="stable")
    _, sizes = np.unique(keys, return_counts=True)
    are_linked = (keys[order[1:]] == keys[order[:-1]]) & (sizes.repeat(sizes)[1:] <= most)
    return np.stack([order[:-1][are_linked], order[1:][are_linked]])


def _joined(family: Indices, links: Indices) -> Indices:
    """Return each row's family once those of the linked rows are one."""
    graph = scipy.sparse.coo_array((np.ones(links.shape[1], bool), tuple(family[links])), (len(family),) * 2)
    return np.asarray(scipy.sparse.csgraph.connected_components(graph, directed=False)[1][family], np.int64)


def _joined_up_to(most: float, family: Indices, links: Indices) -> Indices:
    """The same, but no more than `most` families become one. Those that would stay as they are."""
    joined = _joined(family, links)
    _, members = np.unique(family, return_index=True)
    sizes = np.bincount(joined[members])
    return _joined(family, links[:, sizes[joined[links[0]]] <= most])


def _candidates(pairs: Any, hashes: NDArray[np.uint32]) -> Indices:
    """Return [2, links] of rows that agree in a band of MinHashes which few others have."""
    rows = pairs.shape[0]
    chance = np.random.RandomState(0)
    found = []
    for size in _BANDS:
        band = np.zeros(rows, np.uint64)
        for factor, shift in chance.randint(2**32, size=(size, 2), dtype=np.uint32):
            least = np.minimum.reduceat(hashes * (factor | 1) + shift, pairs.indptr[:-1])
            band = band * np.uint64(2**32 + 15) + least
        first, second = _neighbours(band, _MOST_COPIES)
        found.append(first * rows + second)
    return np.stack(np.divmod(np.unique(np.concatenate(found)), rows))


def _near_copies(hashes: _Hashes) -> Indices:
    """Link rows that share many of their word pairs. A pair counts by its rarity, so boilerplate counts for little."""
    _, rows = np.unique(hashes.plain, return_index=True)
    values, columns = np.unique(hashes.pairs, return_inverse=True)
    pairs = scipy.sparse.csr_array((np.ones(len(columns), np.uint8), columns, hashes.pair_ends))[rows]
    rarity = np.log(len(rows) / np.bincount(pairs.indices).clip(min=1))
    weights = pairs @ rarity
    is_telling = (rarity > np.log(2)).astype(np.int64)  # an instruction that most rows have makes no text longer
    candidates = _candidates(pairs, values[pairs.indices])
    links = []
    for part in np.array_split(candidates, candidates.shape[1] // _COMPARED_AT_ONCE + 1, axis=1):
        shared = pairs[part[0]] * pairs[part[1]]
        is_enough = shared @ is_telling >= _FEWEST_SHARED_PAIRS
        is_close = shared @ rarity > _LEAST_SHARE * weights[part].mean(axis=0)
        links.append(rows[part[:, is_enough & is_close]])
    return np.hstack(links)


def _turns(hashes: _Hashes) -> Indices:
    """Link rows that share an exchange. A conversation is counted by the row in which it goes no further."""
    exchanges = np.array(hashes.exchanges)
    ends = np.array(hashes.exchange_ends)
    owners = np.arange(len(ends) - 1).repeat(np.diff(ends))
    is_last = np.arange(len(exchanges)) == ends[owners + 1] - 1
    final_rows = owners[is_last & ~np.isin(exchanges, exchanges[~is_last])]
    _, distinct = np.unique(np.array(hashes.exact)[final_rows], return_index=True)
    found, conversations = np.unique(exchanges[np.isin(owners, final_rows[distinct])], return_counts=True)
    steps = np.unique(np.column_stack([exchanges[:-1], exchanges[1:]])[~is_last[:-1]], axis=0)
    leading, branches = np.unique(steps[:, 0], return_counts=True)
    stock = np.union1d(found[conversations > _MOST_BRANCHES], leading[branches > _MOST_BRANCHES])
    is_own = ~np.isin(exchanges, stock)
    return np.asarray(owners[is_own][_neighbours(exchanges[is_own])])


def families(rows: Iterable[Content]) -> Prints:
    """Return for each row the fingerprint of its family's shortest row, which a later reply or forward leaves alone."""
    hashes = _Hashes(rows)
    exact = np.array(hashes.exact)
    family = _joined(np.arange(len(exact)), np.hstack([_neighbours(exact), _neighbours(np.array(hashes.plain))]))
    different = family.max() + 1
    most = min(max(_MOST_COPIES, different / 50), different / 4)
    family = _joined_up_to(most, family, _neighbours(np.array(hashes.without_ids)))
    family = _joined_up_to(most, family, _near_copies(hashes))
    family = _joined_up_to(different / 2, family, _turns(hashes))
    by_length = np.lexsort((exact, np.array(hashes.lengths)))
    _, shortest = np.unique(family[by_length], return_index=True)
    return np.asarray(exact[by_length[shortest]][family])
