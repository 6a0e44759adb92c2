"""Conversations as tokens, each marked as part of an answer or not."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.language.chat import Chat, Span
from prefect_finetune.engine.tokens import Tokens, append_arrays, chunks_of


def _answer_marks(offsets: list[Span], answers: list[Span]) -> NDArray[np.bool_]:
    starts, ends = np.array(offsets).T
    marks = np.zeros(len(offsets), dtype=bool)
    for start, end in answers:
        marks |= (ends > start) & (starts < end)
    marks[0] = False  # nothing comes before it to predict it from
    return marks


def tokenise_answers(file: Path, chat: Chat, tokenizer: Any, max_length: int, folder: Path) -> dict[str, int]:
    """A row is cut at its end. One with no answer left is left out."""
    counts, seen = Counter(tokens=0, answer_tokens=0, cut=0, left_out=0), 0
    for prompts, answers in chunks_of(file, ["prompt", "label"]):
        laid_out = [
            chat.with_answers([*json.loads(prompt), {"role": "assistant", "content": answer}])
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        texts = [text for text, _ in laid_out]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        arrays: dict[str, Any] = {"input_ids": [], "answers": [], "lengths": [], "sources": []}
        for row, (_, spans) in enumerate(laid_out):
            ids, marks = encoded["input_ids"][row], _answer_marks(encoded["offset_mapping"][row], spans)[:max_length]
            if not marks.any():
                counts["left_out"] += 1
                continue
            length = int(np.flatnonzero(marks)[-1]) + 1  # a question whose answer was cut off teaches nothing
            for name, values in zip(arrays, (ids[:length], marks[:length], [length], [seen + row]), strict=True):
                arrays[name].append(values)
            counts.update(tokens=length, answer_tokens=int(marks.sum()), cut=int(len(ids) > max_length))
        append_arrays(folder, file.stem, arrays)
        seen += len(prompts)
    return dict(counts)


def prompt_tokens(prompt: str, chat: Chat, tokenizer: Any) -> list[int]:
    messages = json.loads(prompt)
    return tokenizer(chat.prompt(messages), add_special_tokens=False, verbose=False)["input_ids"] if messages else []


def tokenise_prompts(file: Path, chat: Chat, tokenizer: Any, max_length: int, folder: Path) -> dict[str, int]:
    """A prompt that was cut would be another question, so one that is too long gets no tokens."""
    counts = Counter(tokens=0, cut=0, left_out=0)
    for (prompts,) in chunks_of(file, ["prompt"]):
        rows = [prompt_tokens(prompt, chat, tokenizer) for prompt in prompts]
        too_long = [len(ids) >= max_length for ids in rows]
        rows = [ids if len(ids) < max_length else [] for ids in rows]
        append_arrays(folder, file.stem, {"input_ids": rows, "lengths": [map(len, rows)], "too_long": [too_long]})
        counts.update(tokens=sum(map(len, rows)), left_out=sum(too_long))
    return dict(counts)


class Conversations(Tokens):
    @property
    def sources(self) -> Indices:
        """Each row's position in its split's file."""
        return self._arrays["sources"]

    def is_too_long(self, row: int) -> bool:
        """Of a prompt."""
        return bool(self._arrays["too_long"][row])

    def answer_tokens(self, batch: Indices) -> Indices:
        return np.array([self.row(index, "answers").sum() for index in batch], dtype=np.int64)
