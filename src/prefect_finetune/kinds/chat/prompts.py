"""What the kinds share that learn from a model's own answers: their rows are prompts, which may have a reference."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import Field

from prefect_finetune.data.audit import left_out_finding
from prefect_finetune.data.examples import columns_called, read_examples
from prefect_finetune.data.reader.table import Table, file_error
from prefect_finetune.data.summary import ParsedDataset, RowLog, Summary
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.kinds.base import Reader, Splits, read_scored
from prefect_finetune.kinds.chat.calls import stored_row, text_of
from prefect_finetune.kinds.chat.choices import choice_columns
from prefect_finetune.kinds.chat.kind import ChatKind, LanguageParameters, last_messages
from prefect_finetune.kinds.chat.messages import ANSWER, Layout, find_layout, require_layout, with_whole_objects
from prefect_finetune.kinds.chat.reading import reading_row
from prefect_finetune.scores.outcomes import Outcomes, Outputs, WeightedMean
from prefect_finetune.spec.fields import Text
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import DatasetInfo, DatasetSchema, Figures
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Artifact, Store

_REFERENCES = ("reference", "solution", "target")
"""Besides the names of an answer."""


def _layout(table: Table, options: Reading) -> Layout:
    layout = find_layout(table, options) or require_layout(table, options, needs_answer=False)
    choices = choice_columns(table)
    if choices and not options.text_columns:
        names = ",".join(table.columns[index] for index in [*layout.prompt, *choices])
        problem = f"the model would not see a row's choices. Set text_columns={names}, or name the prompt alone."
        raise file_error(table.name, problem)
    references = [index for index in columns_called(table, _REFERENCES) if index not in layout.columns]
    return replace(layout, answer=references[0]) if references and layout.answer is None else layout


def _columns(table: Table, options: Reading) -> tuple[list[int], list[int]]:
    layout = _layout(table, options)
    return layout.prompt, [] if layout.answer is None else [layout.answer]


def _prompts(table: Table, options: Reading, log: RowLog) -> Iterator[tuple[int, str, str]]:
    """The label is the reference, and is empty in a row without one."""
    layout = _layout(table, options)
    for row, cells in log.rows(table, layout.columns):
        try:
            with reading_row(table, row, log.noted) as unused:
                messages = layout.read(cells, unused)
        except InputError as error:
            log.irregular(table, row, error)
            continue
        if not messages or messages[-1]["role"] != ANSWER:
            messages.append({"role": ANSWER, "content": ""})
        if len(messages) > 1 and messages[-2]["role"] != ANSWER and text_of(messages[-2]).strip():
            yield row, *stored_row(messages)
        else:
            log.skipped.add("has no prompt", table.name, row)


def prompt_reader(task: str, metric: str) -> Reader:
    """No file says by itself that it is meant for such a kind."""
    schema = DatasetSchema(task=task, text_columns=["prompt"], labels=None, metrics=[metric])

    def read(splits: Splits, options: Reading, scratch: Path) -> ParsedDataset:
        splits = {split: [with_whole_objects(table, options) for table in tables] for split, tables in splits.items()}
        return read_examples(splits, options, scratch, schema, pa.large_string(), _columns, _prompts)

    return Reader(lambda table, options: False, read, ChatKind.reader.read_inputs)


class PromptParameters(LanguageParameters):
    label_column: Text | None = Field(
        None, description="Read the references from this column, if there are any. It is detected unless you set it."
    )
    dropout: float | None = Field(
        0, ge=0, lt=1, description="Set every dropout layer to this rate. A model writes its samples without dropout."
    )
    max_new_tokens: int | None = Field(
        None, ge=1, description="An answer ends after this many tokens, in training too. The default is 128."
    )


class PromptKind(ChatKind):
    column_titles = ("Prompt", "Reference")

    def describe_reading(self, summary: Summary, task: str) -> str:
        column = summary.label_column
        references = f", references from {quoted(column)}" if column else ""
        return f"Read {summary.rows:,} prompts from {listed(summary.text_columns)}{references}."

    def runs(self, config: dict[str, Any], folder: Path) -> bool:
        return False  # nothing in a configuration says how a language model was tuned

    def length_findings(self, workload: Workload, info: DatasetInfo) -> Iterable[Finding]:
        if workload.left_out:
            yield left_out_finding("no room for an answer", "prompts leave no room for an answer", workload, info)

    def training_metrics(self, info: DatasetInfo) -> list[str]:
        return info.metrics

    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Outcomes:
        places, values = read_scored(store, evaluation, split, ["row", metric], of_base)
        outcomes = WeightedMean(*last_messages(store, evaluation, split, places), [1] * len(places), values)
        return outcomes.only({row for row, value in zip(outcomes.rows, values, strict=True) if value is not None})

    def outputs(self, store: Store, evaluation: Artifact, split: str, of_baseline: bool = False) -> Outputs:
        given = super().outputs(store, evaluation, split, of_baseline)
        return replace(given, truth=[each or None for each in given.truth])

    def _perfect_outputs(
        self, info: DatasetInfo, rows: list[int], texts: list[list[str]], labels: list[Any]
    ) -> Outputs:
        return Outputs(rows, [each[-1] for each in texts], [each or None for each in labels], labels)

    def shown_metrics(self, figures: Figures) -> dict[str, int]:
        return {name: int(figures["rows"] or 0) for name in figures if name != "rows"}
