"""From a dataset's files to prompts and answers, counting every row that was left out."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from prefect_finetune.data import names
from prefect_finetune.data.examples import (
    as_list,
    asked_columns,
    holds_real_lists,
    holds_texts,
    judgement_columns,
    read_examples,
    require_no_judgement,
    sample_of,
)
from prefect_finetune.data.reader.documents import DOCUMENTS
from prefect_finetune.data.reader.table import Table, file_error
from prefect_finetune.data.summary import ParsedDataset, RowLog, Tally
from prefect_finetune.data.tables import read_rows
from prefect_finetune.data.unlabelled import RowReader, read_unlabelled
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import quoted
from prefect_finetune.kinds.chat import choices
from prefect_finetune.kinds.chat.calls import (
    ACCURACY,
    METRICS,
    Message,
    calls_in,
    conversation,
    fits_its_tool,
    stored_row,
    text_of,
)
from prefect_finetune.kinds.chat.messages import (
    ANSWER,
    USUAL_ROLES,
    find_layout,
    names_an_answer,
    require_layout,
    with_whole_objects,
)
from prefect_finetune.kinds.chat.tools import BadRow
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import DatasetSchema

CHAT = DatasetSchema(task="instruct", text_columns=["prompt"], labels=None, metrics=["loss", "perplexity", "rouge_l"])
"""The text is the messages before the last answer, as JSON. The label is that answer.

Plain text, which is learned whole, is one message and an empty label.
"""
_PLAIN = CHAT.model_copy(update={"metrics": ["loss", "perplexity"]})
_QUESTIONS = CHAT.model_copy(update={"metrics": [ACCURACY, *CHAT.metrics]})
_MOST_NOTES = 100


def is_plain(schema: DatasetSchema) -> bool:
    return schema.metrics == _PLAIN.metrics


def holds_conversations(table: Table, options: Reading) -> bool:
    """Only if the columns say so and the answers do not look like labels."""
    if table.facts["format"] == DOCUMENTS:
        return True
    if not options.label_column and {names.plain(name) for name in table.columns} & set(names.SURE_LABEL):
        return False
    table = with_whole_objects(table, options)
    named = asked_columns(table, options)[1]
    if named[1:] or not all(names_an_answer(table, index) for index in named):
        return False
    layout = find_layout(table, options)
    if layout is None or layout.answer is None:
        return layout is not None
    return holds_texts(table, layout.answer)


@contextmanager
def reading_row(table: Table, row: int, noted: Tally) -> Iterator[set[str]]:
    """Give a row's faults their place, and note the keys of its messages that are added to the set."""
    try:
        unused = set[str]()
        yield unused
    except BadRow as error:
        raise file_error(table.name, str(error), row) from None
    if len(noted.counts) < _MOST_NOTES:
        for key in sorted(unused):
            noted.add(f"had messages with the key {quoted(key)}, which is not used", table.name, row)


def require_no_lists_of_texts(table: Table, options: Reading, columns: list[int]) -> None:
    """Such a list may be turns, several answers, or JSON that is to be learned. Only the user knows."""
    if options.label_column or not (table.objects or table.batches):
        return
    for column in columns:
        are_texts = (isinstance(item, str) for cell in sample_of(table, column) for item in as_list(cell) or ())
        if any(are_texts) and holds_real_lists(table, column):
            problem = f"column {quoted(table.columns[column])} holds lists of texts."
            remedy = "Make each a text with transform=FILE.py:FUNCTION, or set label_column to learn them as JSON."
            raise file_error(table.name, f"{problem} {remedy}")


def _up_to_the_last_answer(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return those messages, and the rest."""
    ends = [n for n, message in enumerate(messages, 1) if message["role"] == ANSWER and "weight" not in message]
    end = max(ends, default=0)
    for role in (message["role"] for message in messages[end:] if message["role"] not in USUAL_ROLES):
        raise BadRow(f'no answer follows its message of the role {quoted(role)}. If that is one, call it "{ANSWER}".')
    return messages[:end], messages[end:]


def _calls_fit(messages: list[Message], file: str, row: int) -> bool:
    try:
        return all(fits_its_tool(call, messages[0]["tools"]) for message in messages for call in calls_in(message))
    except TimeoutError as error:
        problem = f"a tool's pattern {quoted(str(error))} takes too long to match. Simplify it, or remove it."
        raise file_error(file, problem, row) from None


def _conversations(table: Table, options: Reading, log: RowLog) -> Iterator[tuple[int, str, str]]:
    layout = require_layout(table, options)
    name = table.name
    skipped = log.skipped
    noted = log.noted
    if layout.answer is not None:
        require_no_lists_of_texts(table, options, [*layout.prompt, layout.answer])
    if not layout.is_plain_text:
        settles = f"text_columns={','.join(table.columns[index] for index in layout.prompt)}"
        require_no_judgement(table, options, judgement_columns(table, layout.columns), settles)
    for row, cells in log.rows(table, layout.columns):
        if layout.is_plain_text:
            text = cells[layout.prompt[0]]
            if text.strip():
                yield row, json.dumps([{"role": "text", "content": text}], ensure_ascii=False), ""
            else:
                skipped.add("has no text", name, row)
            continue
        try:
            with reading_row(table, row, noted) as unused:
                kept, rest = _up_to_the_last_answer(layout.read(cells, unused))
        except InputError as error:
            log.irregular(table, row, error)
            continue
        if layout.is_rated_bad(cells):
            skipped.add("has an answer that is labelled as bad", name, row)
        elif not kept or not text_of(kept[-1]).strip():
            skipped.add("has no answer", name, row)
        elif not any(message["content"].strip() for message in kept[:-1]):
            skipped.add("has no prompt", name, row)
        elif not all(text_of(message).strip() or "tool_call_id" in message for message in kept):
            skipped.add("has an empty message", name, row)
        else:
            for role in dict.fromkeys(message["role"] for message in rest):
                noted.add(f"ended with an unanswered message of the role {quoted(role)}, which was left off", name, row)
            for role in dict.fromkeys(message["role"] for message in kept if message["role"] not in USUAL_ROLES):
                noted.add(f"had messages of the role {quoted(role)}, which are read and not learned", name, row)
            if not _calls_fit(kept, name, row):
                noted.add("had a call that does not fit the row's tools, or whose tool has a broken schema", name, row)
            yield row, *stored_row(kept)


def _columns(table: Table, options: Reading) -> tuple[list[int], list[int]]:
    layout = require_layout(table, options)
    return layout.prompt, [layout.prompt[0] if layout.answer is None else layout.answer]


def read_conversations(splits: dict[str, list[Table]], options: Reading, scratch: Path) -> ParsedDataset:
    splits = {split: [with_whole_objects(table, options) for table in tables] for split, tables in splits.items()}
    first = next(iter(splits.values()))[0]
    if choices.find_layout(first, options):
        return read_examples(splits, options, scratch, _QUESTIONS, pa.large_string(), choices.columns, choices.rows)
    parsed = read_examples(splits, options, scratch, CHAT, pa.large_string(), _columns, _conversations)
    if not any(label for file in parsed.files.values() for (label,) in read_rows(file, ["label"])):
        parsed.schema = _PLAIN
    rows = (
        row for file in parsed.files.values() for row in read_rows(file, ["prompt", "label"]) if '"tools"' in row[0]
    )
    if any("tool_calls" in message for row in rows for message in conversation(*row)):
        parsed.schema = CHAT.model_copy(update={"metrics": [*CHAT.metrics, *METRICS]})
    return parsed


def read_prompts(tables: list[Table], options: Reading, scratch: Path) -> ParsedDataset:
    def reader(table: Table, noted: Tally) -> RowReader:
        layout = require_layout(table, options, needs_answer=False)

        def read(row: int, cells: list[str]) -> list[str]:
            with reading_row(table, row, noted) as unused:
                messages = layout.read(cells, unused)
            if messages and messages[-1]["role"] == ANSWER:
                noted.add("ended with an answer, which the model does not see", table.name, row)
                messages.pop()
            return [json.dumps(messages if messages and text_of(messages[-1]).strip() else [], ensure_ascii=False)]

        return RowReader(layout.prompt, read, empty="[]")

    tables = [with_whole_objects(table, options) for table in tables]
    return read_unlabelled(tables, options, reader, CHAT, pa.large_string(), scratch)
