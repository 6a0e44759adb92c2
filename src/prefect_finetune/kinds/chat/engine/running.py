"""A language model beside its base: the loss of every row, and their answers and calls for a few."""

import json
import math
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, mean
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.running import EngineParts, Scored, Scorer, Writer
from prefect_finetune.engine.sampling import Prompt
from prefect_finetune.engine.session import Advance, uncounted
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import chunks_of
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.chat.calls import (
    ACCURACY,
    ANSWERS_FILE,
    CALLS_FILE,
    METRICS,
    CallComparison,
    Comparison,
    Message,
    call_scores,
    calls_in,
    text_of,
)
from prefect_finetune.kinds.chat.engine.choosing import choose
from prefect_finetune.kinds.chat.engine.files import ChatFiles
from prefect_finetune.kinds.chat.engine.general import GeneralPrompts
from prefect_finetune.kinds.chat.engine.generation import Answer, answer
from prefect_finetune.kinds.chat.engine.objective import ChatObjective, RowLosses
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.kinds.chat.engine.template import split_reasoning
from prefect_finetune.kinds.chat.general import GENERAL_FILE
from prefect_finetune.scores.overlap import rouge_l
from prefect_finetune.spec.parameters import Generation

_LOSSES = pa.schema({"row": pa.int64(), "tokens": pa.int64(), "loss": pa.float64(), "bytes": pa.int64()})

_CALLS = pa.field("tool_calls", pa.json_(pa.large_string()))

Numbers = TypeVar("Numbers")


class Question(NamedTuple):
    idx: int
    messages: list[Message]
    """Up to and with the answer that is wanted."""
    prompt: Prompt


@dataclass
class Responses(Generic[Numbers]):
    """What a model gave for a split."""

    numbers: Numbers
    """For every row."""
    answers: list[Answer] = field(default_factory=list)
    calls: list[Answer] = field(default_factory=list)
    chose_rightly: list[bool] = field(default_factory=list)


def _write_json(comparisons: Mapping[str, Sequence[Comparison]], file: Path) -> None:
    splits = {split: [each.model_dump() for each in rows] for split, rows in comparisons.items()}
    file.write_text(json.dumps(splits, indent=1))


class AnsweringScorer(Scorer[Responses[Numbers]]):
    """It also has the model answer a sample that depends on the rows alone, so that all models get the same one."""

    files: ChatFiles
    model: ChatObjective

    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        super().__init__(inputs, strategy)
        self.generation = Generation(max_new_tokens=self.scoring.answer_tokens)
        self.questions = {split: self._asked(self._sample(split)) for split in self.splits}
        self._general = GeneralPrompts(self.files, writes=bool(self.scoring.answers)) if inputs.job.model.base else None

    def _conversations(self, split: str) -> Iterator[tuple[int, list[Message]]]:
        for chunk in chunks_of(self.inputs.dataset / f"{split}.parquet", ["idx", "prompt", "label"]):
            for idx, prompt, label in zip(*chunk, strict=True):
                yield idx, self.files.conversation(prompt, label)

    def _sample(self, split: str) -> Iterator[tuple[int, list[Message]]]:
        rows = self.splits[split]
        chosen = set(rows.sources(np.random.RandomState(0).permutation(len(rows))[: self.scoring.answers]).tolist())
        for position, (idx, messages) in enumerate(self._conversations(split)):
            if position in chosen and messages[-1]["content"] and "tool_calls" not in messages[-1]:
                yield idx, messages

    def _asked(self, rows: Iterable[tuple[int, list[Message]]]) -> list[Question]:
        questions = (Question(idx, messages, Prompt(self.files.chat.prompt(messages[:-1]))) for idx, messages in rows)
        return [each for each in questions if len(each.prompt.tokens) < self.files.limit]

    def _answers(self, questions: list[Question], advance: Advance = uncounted) -> list[Answer]:
        return answer(self.model, self.strategy, [each.prompt for each in questions], self.generation, advance)

    @property
    def amount(self) -> int:
        return super().amount + sum(map(len, self.questions.values()))

    def run(self, whose: str, advance: Advance) -> dict[str, Responses[Numbers]]:
        found = super().run(whose, advance)
        for split, questions in self.questions.items():
            found[split].answers = self._answers(questions, advance)
        if self._general:
            self._general.run(self.model, self.strategy)
        return found

    @abstractmethod
    def reference(self, question: Question) -> str:
        """Return the text that an answer is held against."""

    @abstractmethod
    def shown(self, written: Answer) -> str: ...

    def write_extras(
        self, own: dict[str, Responses[Numbers]], base: dict[str, Responses[Numbers]], output: Path
    ) -> None:
        comparisons = {
            split: [
                Comparison(
                    idx=question.idx,
                    prompt=question.messages[-2]["content"],
                    reference=self.reference(question),
                    answer=self.shown(own[split].answers[index]),
                    base_answer=self.shown(base[split].answers[index]) if base else None,
                )
                for index, question in enumerate(questions)
            ]
            for split, questions in self.questions.items()
        }
        _write_json(comparisons, output / ANSWERS_FILE)
        if self._general and self._general.prompts:
            moved = self._general.compare()
            (output / GENERAL_FILE).write_text(moved.model_dump_json(indent=1))
            if moved.concern:
                self.session.caveat("forgetting", moved.concern)


class ChatScorer(AnsweringScorer[RowLosses]):
    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        super().__init__(inputs, strategy)
        self._requests: dict[str, list[Question]] = {}
        """Rows at which a call of a tool is wanted."""
        if METRICS[0] in self.info.metrics:
            count = self.scoring.answers
            if not self.files.chat.can_read_calls:
                count = 0
                self.session.caveat(
                    "calls", "This model writes calls in a form that is not read here, so they get no scores."
                )
            self._requests = {split: self._asked(self._first_calls(split, count)) for split in self.splits}

    def _first_calls(self, split: str, count: int) -> list[tuple[int, list[Message]]]:
        found = []
        for idx, messages in self._conversations(split):
            calls = [n for n, each in enumerate(messages) if n and "tool_calls" in each and "weight" not in each]
            if calls:
                found.append((idx, messages[: calls[0] + 1]))
        return [found[place] for place in sorted(np.random.RandomState(0).permutation(len(found))[:count])]

    def run_split(self, split: str, whose: str, advance: Advance) -> Responses[RowLosses]:
        rows = self.splits[split]
        losses = self.model.row_losses(self.strategy, rows, np.arange(len(rows)), advance)
        if not math.isfinite(losses.total):
            raise NonFiniteLoss.in_outputs(whose)
        if ACCURACY not in self.info.metrics:
            return Responses(losses)
        kept = set(rows.sources(np.arange(len(rows))).tolist())
        questions = [messages for place, (_, messages) in enumerate(self._conversations(split)) if place in kept]
        return Responses(losses, chose_rightly=choose(self.model, self.strategy, questions))

    def run(self, whose: str, advance: Advance) -> dict[str, Responses[RowLosses]]:
        found = super().run(whose, advance)
        for split, requests in self._requests.items():
            found[split].calls = self._answers(requests)
        return found

    def reference(self, question: Question) -> str:
        return split_reasoning(question.messages[-1]["content"])[1]

    def shown(self, written: Answer) -> str:
        return written.reply or ""

    def _call_scores(self, request: Question, written: Answer) -> dict[str, bool]:
        tools = request.messages[0]["tools"]
        made = self.model.chat.calls(request.prompt.tokens, written.tokens, tools)
        return call_scores(calls_in(request.messages[-1]), made, tools)

    def judge(self, split: str, given: Responses[RowLosses], base: Responses[RowLosses] | None) -> Scored:
        losses = given.numbers
        figures = losses.figures()
        if given.answers:
            overlaps = map(rouge_l, map(self.shown, given.answers), map(self.reference, self.questions[split]))
            figures |= {"rouge_l": mean(overlaps), "answered_rows": len(given.answers)}
        if unfinished := sum(each.reply is None for each in given.answers):
            self.session.caveat(
                "answer length",
                f"{unfinished} of {len(given.answers)} answers end within their reasoning, so rouge_l gives them 0. "
                f"Raise max_new_tokens (it is {self.generation.max_new_tokens}), or set enable_thinking=false.",
            )
        if given.calls:
            scores = list(map(self._call_scores, self._requests[split], given.calls))
            figures |= {name: fmean(each[name] for each in scores) for name in METRICS}
            figures["called_rows"] = len(scores)
        rows = self.splits[split]
        every = np.arange(len(rows))
        columns = [rows.sources(every), losses.tokens, losses.sums / losses.tokens, rows.answer_bytes(every)]
        table = pa.table(columns, schema=_LOSSES)
        if given.chose_rightly:
            figures = {ACCURACY: fmean(given.chose_rightly)} | figures
            table = table.append_column(ACCURACY, pa.array(given.chose_rightly).cast(pa.int64()))
        return Scored(figures, table)

    def write_extras(
        self, own: dict[str, Responses[RowLosses]], base: dict[str, Responses[RowLosses]], output: Path
    ) -> None:
        super().write_extras(own, base, output)
        comparisons = {
            split: [
                CallComparison(
                    idx=request.idx,
                    prompt=text_of(request.messages[-2]),
                    reference=text_of(request.messages[-1]),
                    answer=own[split].calls[index].text,
                    scores=self._call_scores(request, own[split].calls[index]),
                    base_answer=base[split].calls[index].text if base else None,
                    base_scores=self._call_scores(request, base[split].calls[index]) if base else None,
                )
                for index, request in enumerate(requests)
            ]
            for split, requests in self._requests.items()
        }
        if comparisons:
            _write_json(comparisons, output / CALLS_FILE)


def _tools(prompt: str) -> str:
    """Return a row's tools as JSON, of which many rows share one copy."""
    messages = json.loads(prompt)
    return sys.intern(json.dumps(messages[0]["tools"])) if messages and "tools" in messages[0] else ""


class ChatPredictor(Writer):
    """A prompt that is too long is not cut, and gets no answer."""

    model: ChatObjective
    rows: Conversations

    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        super().__init__(inputs, strategy)
        chunks = chunks_of(inputs.dataset / "test.parquet", ["prompt"])
        self._tools = [_tools(prompt) for (prompts,) in chunks for prompt in prompts]
        if any(self._tools) and self.model.chat.can_read_calls:
            self.columns = self.columns.append(_CALLS)
        elif any(self._tools):
            self.session.warn("This model writes calls in a form that is not read here, so they are only in its text.")

    def why_unanswered(self, row: int) -> str:
        return "prompt_too_long" if self.rows.is_too_long(row) else "no_prompt"

    def write(self, prompts: list[Prompt]) -> Iterable[dict[str, Any]]:
        return map(self._cells, prompts, answer(self.model, self.strategy, prompts, self.options))

    def _cells(self, prompt: Prompt, written: Answer) -> dict[str, Any]:
        reason = "stop" if written.stopped else "length"
        cells = {"prediction": written.text, "finish_reason": reason, "tokens": len(written.tokens)}
        if tools := self._tools[prompt.row]:
            calls = self.model.chat.calls(prompt.tokens, written.tokens, json.loads(tools))
            cells["tool_calls"] = json.dumps(calls, ensure_ascii=False)
        return cells


ENGINE = EngineParts(ChatFiles, ChatScorer, ChatPredictor)
