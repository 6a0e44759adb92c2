"""A language model's answers as columns."""

import json
import sys
from typing import Any

import pyarrow as pa

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objectives.chat.files import ChatFiles
from prefect_finetune.engine.objectives.chat.generation import answer
from prefect_finetune.engine.sampling import Prompt
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import chunks_of
from prefect_finetune.spec.jobs import PredictJob

_SHARD_ANSWERS = {"cpu": 64, "cuda": 1024}
_COLUMNS = pa.schema({"sample": pa.int64(), "prediction": pa.large_string(), "finish_reason": pa.string()})
_CALLS = pa.field("tool_calls", pa.json_(pa.large_string()))


def _tools(prompt: str) -> str:
    """Return a row's tools as JSON, of which many rows share one copy."""
    messages = json.loads(prompt)
    return sys.intern(json.dumps(messages[0]["tools"])) if messages and "tools" in messages[0] else ""


class Predictor:
    was_cut = None  # a prompt that is too long gets no answer

    def __init__(self, job: PredictJob, inputs: Inputs, strategy: Strategy, session: Session) -> None:
        assert isinstance(inputs.files, ChatFiles)
        self._options, self._strategy, self._rows = job.predicting, strategy, inputs.rows("test")
        self._model = inputs.files.for_running(inputs.max_length, strategy)
        self._model.enable_packing(strategy, [self._rows], session)
        chunks = chunks_of(inputs.dataset / "test.parquet", ["prompt"])
        self._tools = [_tools(prompt) for (prompts,) in chunks for prompt in prompts]
        self._columns = _COLUMNS.append(_CALLS) if any(self._tools) and self._model.chat.can_read_calls else _COLUMNS
        if any(self._tools) and self._columns is _COLUMNS:
            session.warn("This model writes calls in a form that is not read here, so they are only in its text.")
        self.outputs_per_row = job.predicting.samples
        self.shard_rows = max(1, _SHARD_ANSWERS[strategy.device.type] // self.outputs_per_row)

    def __call__(self, rows: Indices) -> Any:
        prompts = [
            Prompt(self._rows.row(row).tolist(), row, sample)
            for row in rows.tolist()
            for sample in range(self.outputs_per_row)
        ]
        answers = iter(answer(self._model, self._strategy, [each for each in prompts if each.tokens], self._options))

        def cells(prompt: Prompt) -> tuple[int, str | None, str, str | None]:
            if not prompt.tokens:
                reason = "prompt_too_long" if self._rows.is_too_long(prompt.row) else "no_prompt"
                return prompt.sample, None, reason, None
            written, calls = next(answers), None
            if tools := self._tools[prompt.row]:
                found = self._model.chat.calls(prompt.tokens, written.tokens, json.loads(tools))
                calls = json.dumps(found, ensure_ascii=False)
            return prompt.sample, written.text, "stop" if written.stopped else "length", calls

        columns = list(map(list, zip(*map(cells, prompts), strict=True)))
        return pa.table(columns[: len(self._columns)], schema=self._columns)
