"""A split's tokens on disk, all rows end to end. Ranks map them rather than read them."""

import copy
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices

_CHUNK_ROWS = 1000
_TYPES = {"lengths": "<i4", "input_ids": "<i4", "sources": "<i8", "bytes": "<i8"}


def _type_of(name: str) -> str:
    """Any other array holds marks of one byte, such as token_type_ids, unless its name ends in `.int`."""
    return _TYPES.get(name, "<i4" if name.endswith(".int") else "u1")


def chunks_of(file: Path, columns: list[str]) -> Iterator[list[list[Any]]]:
    """A Parquet file's columns, a few rows at a time."""
    with pq.ParquetFile(file, pre_buffer=False) as opened:
        for chunk in opened.iter_batches(_CHUNK_ROWS, columns=columns, use_threads=False):
            yield [chunk[name].to_pylist() for name in columns]


def append_arrays(folder: Path, split: str, arrays: dict[str, Iterable[Iterable[int]]]) -> None:
    for name, values in arrays.items():
        with (folder / f"{split}-{name}").open("ab") as output:
            output.write(np.fromiter(chain.from_iterable(values), _type_of(name)).tobytes())


class Tokens:
    reference: NDArray[Any] | None = None
    """For each row, what the objective has asked of the untrained network."""
    groups: Indices | None = None
    """For each sequence, a number that it shares with those that start as it does, and are best computed with it."""

    def __init__(self, folder: Path, split: str) -> None:
        arrays: dict[str, NDArray[Any]] = {}
        for file in folder.glob(f"{split}-*"):
            name = file.name.removeprefix(f"{split}-")
            dtype = _type_of(name)
            arrays[name] = np.memmap(file, dtype, "r") if file.stat().st_size else np.zeros(0, dtype)
        self._take(arrays)

    @classmethod
    def in_memory(cls, **sequences: Sequence[Sequence[int]]) -> Self:
        """From `input_ids`, and any marks for the same tokens."""
        tokens = cls.__new__(cls)
        arrays = {name: np.fromiter(chain.from_iterable(each), _type_of(name)) for name, each in sequences.items()}
        tokens._take(arrays | {"lengths": np.array(list(map(len, sequences["input_ids"])))})
        return tokens

    def _take(self, arrays: dict[str, NDArray[Any]]) -> None:
        self._arrays = arrays
        # Row i is tokens[starts[i] : starts[i] + lengths[i]].
        self.lengths: Indices = np.array(self._arrays.pop("lengths"), dtype=np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self.was_cut = np.array(self._arrays.pop("cut", np.zeros(len(self.lengths))), dtype=bool)
        """For each sequence of a text that is read only up to `max_length`."""

    def __len__(self) -> int:
        return len(self.lengths)

    def sequences(self, rows: Indices) -> Indices:
        """What the network reads for these rows, as indices of `lengths` and `row`. Most rows are one sequence."""
        return rows

    def sources(self, rows: Indices) -> Indices:
        """Each row's position in its split's file."""
        return rows

    def fingerprints(self) -> Indices:
        """Return a number for each row, the same for rows of the same tokens."""
        last = (self.sequences(np.array([row]))[-1] for row in range(len(self)))
        return np.fromiter((zlib.crc32(self.row(sequence).tobytes()) for sequence in last), np.int64)

    def strata(self) -> Indices:
        """Return each row's class, if rows have one."""
        return np.zeros(len(self), np.int64)

    @property
    def highest_id(self) -> int:
        return int(self._arrays["input_ids"].max(initial=0))

    def row(self, index: int, name: str = "input_ids") -> NDArray[Any]:
        return self._arrays[name][self._starts[index] :][: self.lengths[index]]

    def cut(self, sequences: Indices, tokens: int) -> Self:
        """A copy in which these sequences have at most so many tokens, and still a loss."""
        cut = copy.copy(self)
        cut.lengths = self.lengths.copy()
        cut._starts = self._starts.copy()
        for index in sequences[self.lengths[sequences] > tokens]:
            cut._starts[index] += min(self._start_of_cut(index, tokens), self.lengths[index] - tokens)
            cut.lengths[index] = tokens
        return cut

    def _start_of_cut(self, index: int, tokens: int) -> int:
        return 0

    def joined(self, sequences: Indices, name: str = "input_ids") -> Indices:
        """The sequences end to end."""
        return np.concatenate([self.row(index, name) for index in sequences], dtype=np.int64)


class Sequences(Tokens):
    """Rows of one or more sequences each. The array `sources` has each sequence's position in its split's file."""

    @cached_property
    def bounds(self) -> Indices:
        """Row i has the sequences from bounds[i] up to bounds[i + 1]."""
        sources = self._arrays.get("sources", np.arange(len(self.lengths)))  # rows to predict may have none
        return np.flatnonzero(np.diff(sources, prepend=-1, append=-2))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def sequences(self, rows: Indices) -> Indices:
        return np.concatenate([np.arange(*self.bounds[row : row + 2]) for row in rows])

    def owners(self, sequences: Indices) -> Indices:
        """The row of each."""
        return np.searchsorted(self.bounds, sequences, side="right") - 1

    def sources(self, rows: Indices) -> Indices:
        return self._arrays["sources"][self.bounds[rows]]
