"""Conversations as tokens, each marked as part of an answer or not."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.tokens import Sequences, append_arrays, chunks_of
from prefect_finetune.kinds.chat.calls import conversation, text_of
from prefect_finetune.kinds.chat.engine.chat import Chat, Span, Transcript


def marks_of(offsets: tuple[Span, ...], spans: list[Span]) -> NDArray[np.bool_]:
    starts, ends = np.array(offsets).T
    marks = np.zeros(len(offsets), dtype=bool)
    for start, end in spans:
        marks |= (ends > start) & (starts < end)
    marks[0] = False  # nothing comes before it to predict it from
    return marks


def _transcripts(prompt: str, label: str, chat: Chat) -> tuple[list[Transcript], int]:
    """Return a row's transcripts, and the bytes of the user's own text that they teach. Plain text has no answer."""
    messages = conversation(prompt, label)
    if not label:
        text = messages[0]["content"]
        return [chat.plain(text)], len(text.encode())
    learned = (text_of(each) for each in messages[1:] if each["role"] == "assistant" and each.get("weight") != 0)
    return chat.transcripts(messages), len("".join(learned).encode())


def tokenise_answers(file: Path, chat: Chat, max_length: int, folder: Path) -> dict[str, int]:
    """A row is cut at its end. One with no answer left is left out."""
    counts = Counter(tokens=0, answer_tokens=0, cut=0, left_out=0)
    seen = 0
    for prompts, labels in chunks_of(file, ["prompt", "label"]):
        read = [_transcripts(prompt, answer, chat) for prompt, answer in zip(prompts, labels, strict=True)]
        transcripts = [(source, each) for source, (row, _) in enumerate(read, start=seen) for each in row]
        encoded = chat.encode([each.text for _, each in transcripts])
        kept = set()
        cut = set()
        arrays: dict[str, Any] = {"input_ids": [], "answers": [], "scored": [], "lengths": [], "sources": []}
        for (source, transcript), tokens in zip(transcripts, encoded, strict=True):
            ids, offsets = zip(*tokens[:max_length], strict=True)
            if len(tokens) > max_length:
                cut.add(source)
            answers, scored = marks_of(offsets, transcript.answers), marks_of(offsets, transcript.scored)
            if not scored.any():
                continue
            length = int(np.flatnonzero(answers)[-1]) + 1  # a question whose answer was cut off teaches nothing
            values = ids[:length], answers[:length], scored[:length], [length], [source]
            for name, each in zip(arrays, values, strict=True):
                arrays[name].append(each)
            counts.update(tokens=length, answer_tokens=int(answers.sum()))
            kept.add(source)
        counts.update(cut=len(cut & kept), left_out=len(prompts) - len(kept))
        arrays["bytes"] = [[0 if source in cut else read[source - seen][1]] for (source,) in arrays["sources"]]
        append_arrays(folder, file.stem, arrays)
        seen += len(prompts)
    return dict(counts)


def tokenise_prompts(file: Path, chat: Chat, max_length: int, folder: Path) -> dict[str, int]:
    """A prompt that was cut would be another question, so one that is too long gets no tokens."""
    counts = Counter(tokens=0, cut=0, left_out=0)
    for (prompts,) in chunks_of(file, ["prompt"]):
        rows = [chat.prompt(messages) if messages else [] for messages in map(json.loads, prompts)]
        too_long = [len(ids) >= max_length for ids in rows]
        rows = [ids if len(ids) < max_length else [] for ids in rows]
        append_arrays(folder, file.stem, {"input_ids": rows, "lengths": [map(len, rows)], "too_long": [too_long]})
        counts.update(tokens=sum(map(len, rows)), left_out=sum(too_long))
    return dict(counts)


class Conversations(Sequences):
    """A conversation has a sequence for each of its transcripts."""

    def _start_of_cut(self, index: int, tokens: int) -> int:
        first_answer = int(self.row(index, "answers").argmax())
        return max(0, first_answer - tokens // 2)

    def answer_bytes(self, rows: Indices) -> Indices:
        """The size of each row's answers, or 0 if it was cut."""
        return self._arrays["bytes"][self.bounds[rows]]

    def is_too_long(self, row: int) -> bool:
        """Whether the row's prompt was too long to be answered."""
        return bool(self._arrays["too_long"][row])
