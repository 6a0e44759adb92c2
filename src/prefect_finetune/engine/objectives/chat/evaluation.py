"""A language model beside its base model: the loss of every row, and their answers to a few."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.engine.baseline import base_of
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objectives.chat.calling import Attempt, Requests, call_figures
from prefect_finetune.engine.objectives.chat.files import ChatFiles
from prefect_finetune.engine.objectives.chat.generation import answer
from prefect_finetune.engine.objectives.chat.objective import ChatObjective, loss_figures
from prefect_finetune.engine.objectives.chat.rows import Conversations, prompt_tokens
from prefect_finetune.engine.objectives.chat.template import split_reasoning
from prefect_finetune.engine.sampling import Prompt
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import chunks_of
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.chat.calls import METRICS, conversation
from prefect_finetune.kinds.chat.records import ANSWERS_FILE, CALLS_FILE, Comparison
from prefect_finetune.scores.overlap import rouge_l
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.spec.parameters import Generation
from prefect_finetune.spec.references import Figures, Scores

_LOSSES = pa.schema({"row": pa.int64(), "tokens": pa.int64(), "loss": pa.float64(), "bytes": pa.int64()})


@dataclass(frozen=True)
class Question:
    idx: int
    text: str
    label: Any
    prompt: Prompt


def sample_questions(file: Path, rows: Conversations, files: ChatFiles, count: int) -> Iterator[Question]:
    """A sample that depends on the rows alone, so that models answer the same ones."""
    chosen = set(rows.sources(np.random.RandomState(0).permutation(len(rows))[:count]).tolist())
    every = (row for chunk in chunks_of(file, ["idx", "prompt", "label"]) for row in zip(*chunk, strict=True))
    for position, (idx, prompt, label) in enumerate(every):
        if position in chosen and label and len(tokens := prompt_tokens(prompt, files.chat)) < files.limit:
            *_, asked, wanted = conversation(prompt, label)
            if "tool_calls" not in wanted:
                yield Question(idx, asked["content"], wanted["content"], Prompt(tokens))


def _row_losses(
    model: ChatObjective, strategy: Strategy, rows: Conversations, file: Path, advance: Callable[[int], None]
) -> Figures:
    tokens, summed = 0, 0.0
    with pq.ParquetWriter(file, _LOSSES) if strategy.accelerator.is_main_process else nullcontext() as writer:
        for window, counts, sums in model.row_losses(strategy, rows, advance):
            tokens, summed = tokens + int(counts.sum()), summed + float(sums.sum())
            if writer:
                columns = [rows.sources(window), counts, sums.numpy() / counts, rows.answer_bytes(window)]
                writer.write_table(pa.table(columns, schema=_LOSSES))
    if not math.isfinite(summed):
        raise NonFiniteLoss.in_outputs()
    return loss_figures(len(rows), tokens, summed)


@dataclass
class _Scorer:
    strategy: Strategy
    session: Session
    rows: dict[str, Conversations]
    questions: dict[str, list[Question]]
    requests: dict[str, Requests]
    options: Generation
    advance: Callable[[int], None]

    def score(
        self, model: ChatObjective, folder: Path
    ) -> tuple[Scores, dict[str, list[str]], dict[str, list[Attempt]]]:
        """Return each split's figures, answers and calls. The rows' losses go into `folder`."""
        folder.mkdir(exist_ok=True)
        model.enable_packing(self.strategy, list(self.rows.values()), self.session)
        scores, answers = {}, {}
        for split, rows in self.rows.items():
            scores[split] = _row_losses(model, self.strategy, rows, folder / f"{split}.parquet", self.advance)
        for split, questions in self.questions.items():
            written = answer(model, self.strategy, [question.prompt for question in questions], self.options)
            answers[split] = [each.reply or "" for each in written]
            if unfinished := sum(each.reply is None for each in written):
                self.session.caveat(
                    "answer length",
                    f"{unfinished} of {len(written)} answers end within their reasoning, so rouge_l gives them 0. "
                    f"Raise max_new_tokens (it is {self.options.max_new_tokens}), or set enable_thinking=false.",
                )
            if questions:
                references = (split_reasoning(question.label)[1] for question in questions)
                overlap = mean(map(rouge_l, answers[split], references))
                scores[split] |= {"rouge_l": overlap, "answered_rows": len(questions)}
            self.advance(len(questions))
        attempts = {split: each.attempt(model, self.strategy, self.options) for split, each in self.requests.items()}
        return {split: scores[split] | call_figures(attempts.get(split, [])) for split in scores}, answers, attempts


def evaluate(job: EvaluateJob, inputs: Inputs, strategy: Strategy, session: Session, output: Path) -> dict[str, Any]:
    files, base, accelerator = inputs.files, job.model.base, strategy.accelerator
    assert isinstance(files, ChatFiles)
    rows = {split: inputs.rows(split) for split in job.dataset.info.held_out}
    count = job.scoring.answers
    questions = {s: list(sample_questions(inputs.dataset / f"{s}.parquet", rows[s], files, count)) for s in rows}
    total = (sum(map(len, rows.values())) + sum(map(len, questions.values()))) * (2 if base else 1)
    options = Generation(max_new_tokens=job.scoring.answer_tokens)
    requests = {}
    if METRICS[0] in job.dataset.info.metrics:
        if not (readable := files.chat.can_read_calls):
            session.caveat("calls", "This model writes calls in a form that is not read here, so they get no scores.")
        requests = {s: Requests.sample(inputs.dataset / f"{s}.parquet", files, count * readable) for s in rows}
    scorer = _Scorer(strategy, session, rows, questions, requests, options, session.counting(total))

    model = files.for_running(inputs.max_length, strategy)
    metrics, after, called = scorer.score(model, output / "predictions")
    baseline: Scores = {}
    before, called_before = dict[str, list[str]](), dict[str, list[Attempt]]()
    if base:
        with base_of(model, inputs, strategy):
            baseline, before, called_before = scorer.score(model, output / "baseline")
    scorer.advance(total)

    table = {
        split: [
            Comparison(
                idx=question.idx,
                prompt=question.text,
                reference=split_reasoning(question.label)[1],
                answer=after[split][index],
                base_answer=before[split][index] if before else None,
            ).model_dump()
            for index, question in enumerate(asked)
        ]
        for split, asked in questions.items()
    }
    if accelerator.is_main_process:
        (output / ANSWERS_FILE).write_text(json.dumps(table, indent=1))
        if calls := {split: each.compare(called[split], called_before.get(split)) for split, each in requests.items()}:
            (output / CALLS_FILE).write_text(json.dumps(calls, indent=1))
    return {"metrics": metrics, "baseline": baseline, "predictions": {split: len(each) for split, each in rows.items()}}
