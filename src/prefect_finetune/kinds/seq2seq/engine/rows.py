"""A row's tokens are its source's and then its target's."""

from collections import Counter
from pathlib import Path
from typing import Any, Self

import numpy as np

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.texts import encode, marks
from prefect_finetune.engine.tokens import Tokens, append_arrays, chunks_of


def _layout(text: str) -> tuple[int, int]:
    """Return how many line breaks and tabs a text has."""
    return text.strip().count("\n"), text.strip().count("\t")


def tokenise_pairs(file: Path, tokenizer: Any, prefix: str, max_length: int, folder: Path) -> dict[str, int]:
    counts = Counter(tokens=0, answer_tokens=0, cut=0, unwritable=0, reshaped=0)
    for texts, labels in chunks_of(file, ["source", "label"]):
        encoded, cut = encode(tokenizer, max_length, text=[prefix + text for text in texts])
        sources = encoded["input_ids"]
        targets = [list[int]() for _ in texts]
        if None not in labels:
            encoded, also_cut = encode(tokenizer, max_length, text_target=labels)
            targets = encoded["input_ids"]
            cut = cut | also_cut
            written = tokenizer.batch_decode(targets, skip_special_tokens=True)
            whole = (row for row in range(len(labels)) if row not in also_cut)
            counts.update(reshaped=sum(_layout(written[row]) != _layout(labels[row]) for row in whole))
        rows = [source + target if text else [] for text, source, target in zip(texts, sources, targets, strict=True)]
        arrays = {"input_ids": rows, "lengths": [list(map(len, rows))], "answers.int": [list(map(len, targets))]}
        append_arrays(folder, file.stem, {**arrays, "cut": [marks(cut, len(rows))]})
        counts.update(tokens=sum(map(len, rows)), answer_tokens=sum(map(len, targets)), cut=len(cut))
        counts.update(unwritable=sum(tokenizer.unk_token_id in target for target in targets))
    return dict(counts)


class Pairs(Tokens):
    def target_lengths(self, rows: Indices | slice) -> Indices:
        return self._arrays["answers.int"][rows].astype(np.int64)

    def source(self, row: int) -> Indices:
        return self.row(row)[: self.lengths[row] - self._arrays["answers.int"][row]]

    def target(self, row: int) -> Indices:
        return self.row(row)[len(self.source(row)) :]

    def cut(self, sequences: Indices, tokens: int) -> Self:
        """It keeps the end of the source and the start of the target."""
        cut = super().cut(sequences, tokens)
        dropped = self._starts + self.lengths - cut._starts - cut.lengths
        cut._arrays = self._arrays | {"answers.int": self._arrays["answers.int"] - dropped}
        return cut

    def _start_of_cut(self, index: int, tokens: int) -> int:
        return max(0, len(self.source(index)) - tokens // 2)
