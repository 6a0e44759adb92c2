"""Learning from a model's own answers: the prompts, the samples that a step makes of them, and their scoring."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.sampling import Prompt
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import send
from prefect_finetune.engine.tokens import append_arrays, chunks_of
from prefect_finetune.kinds.chat import OnPolicy
from prefect_finetune.kinds.chat.calls import Message, conversation, text_of
from prefect_finetune.kinds.chat.engine.files import ChatFiles
from prefect_finetune.kinds.chat.engine.generation import Answer, answer
from prefect_finetune.kinds.chat.engine.objective import ChatObjective
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.kinds.chat.engine.running import AnsweringScorer, Numbers, Question
from prefect_finetune.scores.rewards import Task
from prefect_finetune.spec.jobs import DataJob
from prefect_finetune.spec.parameters import Answering, Generation, Recipe
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.spec.workload import Workload


class Prompts(Conversations):
    """All their tokens are marked as answers, so that a trace of memory and a check of rounding have a loss."""

    def __init__(self, dataset: Path, tokens: Path, split: str) -> None:
        super().__init__(tokens, split)
        self._file = dataset / f"{split}.parquet"

    @cached_property
    def _tasks(self) -> list[Task]:
        chunks = chunks_of(self._file, ["prompt", "label"])
        rows = (conversation(*row) for chunk in chunks for row in zip(*chunk, strict=True))
        return [Task(text_of(asked), text_of(wanted) or None) for *_, asked, wanted in rows]

    def tasks(self, rows: Indices) -> list[Task]:
        return [self._tasks[source] for source in self.sources(rows)]


class Samples(Conversations):
    """Prompts with the model's answers. An answer that it gave to one prompt several times is here once."""

    weights: NDArray[np.float32]
    """For each, the sum of those of its copies."""

    @classmethod
    def of(cls, rows: Prompts, batch: Indices, groups: Sequence[Sequence[Answer]], weights: NDArray[Any]) -> Self:
        """`weights` is [prompts, answers]."""
        summed: dict[tuple[int, tuple[int, ...]], float] = {}
        for row, answers, own in zip(batch.tolist(), groups, weights.tolist(), strict=True):
            for each, weight in zip(answers, own, strict=True):
                key = row, (*each.tokens, *each.end)
                summed[key] = summed.get(key, 0) + weight
        samples = cls.in_memory(
            input_ids=[[*rows.row(row).tolist(), *written] for row, written in summed],
            answers=[[False] * int(rows.lengths[row]) + [True] * len(written) for row, written in summed],
        )
        samples.groups = np.array([row for row, _ in summed])
        samples.weights = np.array(list(summed.values()), dtype=np.float32)
        return samples


def written_tokens(groups: Sequence[Sequence[Answer]]) -> int:
    return sum(len(each.tokens) + len(each.end) for answers in groups for each in answers)


def mean_length(groups: Sequence[Sequence[Answer]]) -> float:
    return float(np.mean([len(each.tokens) for answers in groups for each in answers]))


def sampling_of(options: Recipe | Answering) -> Generation:
    """A model that is only scored writes one sample for each prompt."""
    asked = options.part(OnPolicy)
    tokens = options.part(Answering).answer_tokens
    return Generation(samples=asked.samples or 1, temperature=asked.temperature or 1, max_new_tokens=tokens)


@dataclass(kw_only=True)
class SampledObjective(ChatObjective):
    sampling: Generation

    def _start_packing(self, strategy: Strategy, longest: int) -> str | None:
        return super()._start_packing(strategy, min(self.limit, longest + self.sampling.max_new_tokens))

    def write(self, strategy: Strategy, rows: Prompts, batch: Indices, options: Generation) -> list[list[Answer]]:
        """Return each prompt's answers, drawn by the seed and its place in its file. Every rank must call this."""
        prompts = [
            Prompt(rows.row(row).tolist(), source, sample)
            for row, source in zip(batch.tolist(), rows.sources(batch).tolist(), strict=True)
            for sample in range(options.samples)
        ]
        answers = answer(self, strategy, prompts, options)
        return [answers[start : start + options.samples] for start in range(0, len(answers), options.samples)]

    @abstractmethod
    def sample_losses(self, module: Any, samples: Samples, batch: Indices, device: torch.device) -> torch.Tensor:
        """Return a loss for each of their answers' tokens."""

    def loss(self, module: Any, rows: Conversations, batch: Indices, device: torch.device) -> torch.Tensor:
        if not isinstance(rows, Samples):  # but rows to replay, or bare prompts
            return super().loss(module, rows, batch, device)
        weights = rows.weights[batch].repeat([rows.answer_tokens(each) for each in batch[:, None]])
        return (self.sample_losses(module, rows, batch, device) * send(weights, device)).sum()


class PromptFiles(ChatFiles):
    def tokenise(self, file: Path, info: DatasetInfo, max_length: int, folder: Path) -> dict[str, int]:
        """A prompt that was cut would be another question, so one that is too long is left out."""
        counts = Counter(tokens=0, answer_tokens=0, cut=0, left_out=0)
        seen = 0
        for (prompts,) in chunks_of(file, ["prompt"]):
            encoded = enumerate(map(self.chat.prompt, map(json.loads, prompts)), start=seen)
            kept = {source: ids for source, ids in encoded if len(ids) < max_length}
            marks = [[False] + [True] * (len(ids) - 1) for ids in kept.values()]
            arrays = {"input_ids": kept.values(), "answers": marks, "lengths": [map(len, marks)], "sources": [kept]}
            append_arrays(folder, file.stem, arrays)  # type: ignore[arg-type]
            tokens = sum(map(len, marks))
            counts.update(tokens=tokens, answer_tokens=tokens, left_out=len(prompts) - len(kept))
            seen += len(prompts)
        return dict(counts)

    def rows(self, dataset: Path, tokens: Path, split: str, info: DatasetInfo) -> Prompts:
        return Prompts(dataset, tokens, split)

    def with_its_own_work(self, workload: Workload, job: DataJob) -> Workload:
        sampling = sampling_of(job.options)  # type: ignore[arg-type]
        return workload.with_samples(sampling.samples, min(sampling.max_new_tokens, self.limit))


class PromptScorer(AnsweringScorer[Numbers]):
    def _answered_rows(self, split: str) -> Indices:
        return np.random.RandomState(0).permutation(len(self.splits[split]))[: self.scoring.answers]

    def _sample(self, split: str) -> Iterator[tuple[int, list[Message]]]:
        chosen = set(self.splits[split].sources(self._answered_rows(split)).tolist())
        return (row for position, row in enumerate(self._conversations(split)) if position in chosen)

    def reference(self, question: Question) -> str:
        return text_of(question.messages[-1])

    def shown(self, written: Answer) -> str:
        return written.reply or ""
