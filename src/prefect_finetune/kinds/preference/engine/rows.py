"""Pairs as tokens. A row is the prompt with the chosen answer, and then the prompt with the rejected one."""

import copy
import json
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.tokens import append_arrays, chunks_of
from prefect_finetune.kinds.chat.engine.chat import Chat
from prefect_finetune.kinds.chat.engine.rows import Conversations, marks_of


def tokenise_pairs(file: Path, chat: Chat, max_length: int, folder: Path) -> dict[str, int]:
    """Each side is cut at its end. A pair whose sides are then the same is left out."""
    counts = Counter(tokens=0, answer_tokens=0, cut=0, left_out=0)
    seen = 0
    for prompts, labels in chunks_of(file, ["prompt", "label"]):
        transcripts = []
        for prompt, label in zip(prompts, labels, strict=True):
            context = [message | {"weight": 0} for message in json.loads(prompt)]  # its own answers are not judged
            for answer in (label["chosen"], label["rejected"]):
                transcripts += chat.transcripts([*context, {"role": "assistant", "content": answer}])
        encoded = chat.encode([each.text for each in transcripts])
        arrays: dict[str, Any] = {"input_ids": [], "answers": [], "rejected": [], "lengths": [], "sources": []}
        for row in range(len(prompts)):
            ids, marks = [], []
            for side in (2 * row, 2 * row + 1):
                tokens, offsets = zip(*encoded[side][:max_length], strict=True)
                ids.append(tokens)
                marks.append(marks_of(offsets, transcripts[side].answers))
            if ids[0] == ids[1] or not all(each.any() for each in marks):
                counts.update(left_out=1)
                continue
            both = ids[0] + ids[1]
            answers = np.concatenate(marks)
            values = both, answers, np.arange(len(both)) >= len(ids[0]), [len(both)], [seen + row]
            for name, each in zip(arrays, values, strict=True):
                arrays[name].append(each)
            was_cut = max(len(encoded[2 * row]), len(encoded[2 * row + 1])) > max_length
            counts.update(tokens=len(both), answer_tokens=int(answers.sum()), cut=int(was_cut))
        append_arrays(folder, file.stem, arrays)
        seen += len(prompts)
    return dict(counts)


class Pairs(Conversations):
    @cached_property
    def sides(self) -> Conversations:
        """The same tokens as sequences of their own: 2i is row i's chosen side, and 2i + 1 its rejected one."""
        sides = copy.copy(self)
        rejected = np.add.reduceat(self._arrays["rejected"], self._starts, dtype=np.int64)
        sides.lengths = np.column_stack([self.lengths - rejected, rejected]).ravel()
        sides._starts = np.cumsum(sides.lengths) - sides.lengths
        return sides

    def cut(self, sequences: Indices, tokens: int) -> Self:
        cut = copy.copy(self)
        cut.sides = Conversations.cut(self.sides, np.concatenate([2 * sequences, 2 * sequences + 1]), tokens)
        return cut
