"""Conversations as tokens, each marked as part of an answer or not."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.strategy.ranks import send
from prefect_finetune.engine.tokens import Sequences, append_arrays, chunks_of
from prefect_finetune.kinds.chat.calls import Message, conversation, text_of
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


def _windows(tokens: int, max_length: int) -> list[slice]:
    """Return the fewest that hold a document, of about equal length.

    Each starts on the last token of the one before, so that every token is predicted once.
    """
    count = max(1, math.ceil((tokens - 1) / (max_length - 1)))
    edges = [(tokens - 1) * number // count for number in range(count + 1)]
    return [slice(start, end + 1) for start, end in pairwise(edges)]


def tokenise_answers(file: Path, chat: Chat, max_length: int, folder: Path) -> dict[str, int]:
    """Plain text is split into windows. A conversation is cut at its end, and left out if no answer is left."""
    counts = Counter(tokens=0, answer_tokens=0, cut=0, left_out=0)
    seen = 0
    for prompts, labels in chunks_of(file, ["prompt", "label"]):
        read = [_transcripts(prompt, answer, chat) for prompt, answer in zip(prompts, labels, strict=True)]
        transcripts = [(source, each) for source, (row, _) in enumerate(read, start=seen) for each in row]
        encoded = chat.encode([each.text for _, each in transcripts])
        kept = set()
        cut = set()
        arrays: dict[str, Any] = {
            name: [] for name in ("input_ids", "answers", "scored", "lengths", "sources", "window")
        }
        for (source, transcript), tokens in zip(transcripts, encoded, strict=True):
            is_plain = not labels[source - seen]
            if len(tokens) > max_length and not is_plain:
                cut.add(source)
            for number, part in enumerate(_windows(len(tokens), max_length) if is_plain else [slice(max_length)]):
                ids, offsets = zip(*tokens[part], strict=True)
                answers, scored = marks_of(offsets, transcript.answers), marks_of(offsets, transcript.scored)
                if not scored.any():
                    continue
                length = int(np.flatnonzero(answers)[-1]) + 1  # a question whose answer was cut off teaches nothing
                values = ids[:length], answers[:length], scored[:length], [length], [source], [number > 0]
                for name, each in zip(arrays, values, strict=True):
                    arrays[name].append(each)
                counts.update(tokens=length, answer_tokens=int(answers.sum()), windows=int(number > 0))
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

    @classmethod
    def of_answers(cls, chat: Chat, conversations: Iterable[list[Message]]) -> Self:
        """Return the last answer of each, without the token that ends it. Nothing is cut."""
        transcripts = [chat.transcripts(messages)[-1] for messages in conversations]
        ids = []
        marks = []
        for transcript, tokens in zip(transcripts, chat.encode([each.text for each in transcripts]), strict=True):
            numbers, offsets = zip(*tokens[:-1], strict=True)
            ids.append(numbers)
            marks.append(marks_of(offsets, transcript.scored[-1:]).tolist())
        return cls.in_memory(input_ids=ids, scored=marks)

    def answer_tokens(self, sequences: Indices) -> int:
        return sum(int(self.row(index, "answers").sum()) for index in sequences)

    def marked(
        self, batch: Indices, device: torch.device, marks: str = "answers"
    ) -> tuple[list[NDArray[Any]], torch.Tensor, torch.Tensor]:
        """Return the sequences, their marked tokens, and the places that predict those, counted end to end."""
        ids = [self.row(index) for index in batch]
        places = np.flatnonzero(np.concatenate([self.row(index, marks) for index in batch]))
        truth, wanted = send(np.stack([np.concatenate(ids)[places], places - 1]), device)
        return ids, truth, wanted

    def _start_of_cut(self, index: int, tokens: int) -> int:
        first_answer = int(self.row(index, "answers").argmax())
        return max(0, first_answer - tokens // 2)

    def answer_bytes(self, rows: Indices) -> Indices:
        """The size of each row's answers, or 0 if it was cut."""
        return self._arrays["bytes"][self.bounds[rows]]

    def is_too_long(self, row: int) -> bool:
        """Whether the row's prompt was too long to be answered."""
        return bool(self._arrays["too_long"][row])


class TrainingRows(Conversations):
    """Each window of a document is a row of its own here, so that a step's size does not depend on the documents'."""

    @cached_property
    def bounds(self) -> Indices:
        starts = np.diff(self._arrays["sources"], prepend=-1) != 0
        return np.flatnonzero(np.append(starts | self._arrays["window"].astype(bool), True))

    def fingerprints(self) -> Indices:
        """A document's windows have one, so they are set aside together."""
        _, first, inverse = np.unique(self.sources(np.arange(len(self))), return_index=True, return_inverse=True)
        return np.asarray(super().fingerprints()[first][inverse])
