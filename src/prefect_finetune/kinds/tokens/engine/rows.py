"""Texts as overlapping windows of tokens. A word is tagged at its first token, in one window only."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.tokens import Sequences, append_arrays, chunks_of
from prefect_finetune.kinds.tokens.metrics import Span
from prefect_finetune.kinds.tokens.tags import words_in
from prefect_finetune.spec.references import DatasetSchema

_ARRAYS = ("input_ids", "tags.int", "starts.int", "ends.int")
"""The last three are 0 for a token that is not tagged. Tag 0 is O, and then each type has a B and an I."""


def _words(text: str, column: str, offsets: Indices) -> tuple[Indices, Indices, Indices]:
    """Return each word's first token, its start and its end. Words that share their first token become one."""
    words = np.array(words_in(text, column), dtype=np.int64).reshape(-1, 2)
    firsts = offsets[:, 1].searchsorted(words[:, 0], side="right")
    has_token = np.append(offsets[:, 0], len(text))[firsts] < words[:, 1]
    tokens, starts, counts = np.unique(firsts[has_token], return_index=True, return_counts=True)
    return tokens, words[has_token][starts, 0], words[has_token][starts + counts - 1, 1]


def _windows(columns: Indices, room: int) -> Iterator[Indices]:
    """Neighbours share a quarter of their tokens, and each tags its own half of those."""
    overlap = room // 4
    length = columns.shape[1]
    for start in range(0, max(1, length - overlap), room - overlap):
        window = columns[:, start : start + room].copy()
        window[1:, : overlap // 2 if start else 0] = 0
        window[1:, room - overlap + overlap // 2 if start + room < length else room :] = 0
        yield window


def tokenise_entities(
    file: Path, schema: DatasetSchema, tokenizer: Any, max_length: int, folder: Path
) -> dict[str, int]:
    probe = tokenizer("a", return_special_tokens_mask=True)
    (column,) = schema.text_columns
    own = np.flatnonzero(np.array(probe["special_tokens_mask"]) == 0)
    around = probe["input_ids"][: own[0]], probe["input_ids"][own[-1] + 1 :]
    before, after = (np.pad(np.array([ids], dtype=np.int64), ((0, 3), (0, 0))) for ids in around)
    room = max_length - before.shape[1] - after.shape[1]
    counts = Counter(tokens=0, cut=0)
    row = 0
    for texts, labels in chunks_of(file, [column, "label"]):
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        windows, sources = [], []
        for text, spans, ids, offsets in zip(
            texts, labels, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            tokens, starts, ends = _words(text, column, np.array(offsets, dtype=np.int64).reshape(-1, 2))
            columns = np.zeros((len(_ARRAYS), len(ids) or 1), dtype=np.int64)
            columns[0] = ids or tokenizer.pad_token_id
            columns[2:, tokens] = (starts, ends)
            for span in spans or ():
                inside = tokens[ends.searchsorted(span["start"], side="right") : starts.searchsorted(span["end"])]
                columns[1, inside] = 2 + 2 * (schema.labels or []).index(span["label"])
                columns[1, inside[:1]] -= 1
                fits = len(inside) and (columns[2, inside[0]], columns[3, inside[-1]]) == (span["start"], span["end"])
                counts.update(entities=1, misaligned=int(not fits))
            made = [np.hstack([before, window, after]) for window in _windows(columns, room)]
            windows += made
            sources += [row] * len(made)
            row += 1
            counts.update(tokens=sum(each.shape[1] for each in made), cut=int(len(made) > 1))
        arrays: dict[str, Any] = dict(zip(_ARRAYS, np.hstack(windows)[:, None], strict=True))
        append_arrays(
            folder, file.stem, arrays | {"lengths": [[each.shape[1] for each in windows]], "sources": [sources]}
        )
    return dict(counts)


class Windows(Sequences):
    def __init__(self, dataset: Path, tokens: Path, split: str, schema: DatasetSchema) -> None:
        super().__init__(tokens, split)
        self._file = dataset / f"{split}.parquet"
        self._column = schema.text_columns[0]

    def tagged(self, windows: Indices) -> Indices:
        """The places of the tokens that are tagged, with the windows end to end."""
        return np.flatnonzero(self.joined(windows, "ends.int"))

    def words(self, row: int) -> list[list[int]]:
        windows = self.sequences(np.array([row]))
        edges = np.column_stack([self.joined(windows, name) for name in ("starts.int", "ends.int")])
        return list(edges[self.tagged(windows)].tolist())

    @cached_property
    def table(self) -> Any:
        return pq.read_table(self._file)

    def texts(self, rows: Indices) -> list[str]:
        return list(self.table[self._column].take(rows).to_pylist())

    def truth(self, rows: Indices) -> list[list[Span]]:
        return list(self.table["label"].take(rows).to_pylist())
