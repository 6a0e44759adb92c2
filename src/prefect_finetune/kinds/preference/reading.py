"""From a dataset's files to preference pairs, in TRL's, ShareGPT's and OpenAI's layouts."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import pyarrow as pa

from prefect_finetune.data import names
from prefect_finetune.data.columns import named_columns
from prefect_finetune.data.examples import as_list, asked_columns, read_examples
from prefect_finetune.data.reader.table import OR_TRANSFORM, Table, as_json, file_error
from prefect_finetune.data.summary import ParsedDataset, RowLog
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed
from prefect_finetune.kinds.chat.calls import Message
from prefect_finetune.kinds.chat.messages import ANSWER, Layout, find_layout, messages_in
from prefect_finetune.kinds.chat.reading import reading_row, require_no_lists_of_texts
from prefect_finetune.kinds.chat.tools import BadRow
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import DatasetSchema

PAIRS = DatasetSchema(
    task="preference", text_columns=["prompt"], labels=None, metrics=["reward_accuracy", "reward_margin", "loss"]
)
"""The text is the messages before the answers, as JSON."""
LABEL = pa.struct({"chosen": pa.large_string(), "rejected": pa.large_string()})

# Plain names. The reader spreads a lone message over columns such as chosen.from and chosen.value.
_CHOSEN = re.compile(r"chosen(value|content|response|answer)?|preferredoutput")
_REJECTED = re.compile(r"rejected(value|content|response|answer)?|nonpreferredoutput")
_SPEAKERS = re.compile(r"(chosen|rejected)(from|role)")


@dataclass(frozen=True)
class _Columns:
    prompt: Layout | None
    """None where each answer starts with the prompt."""
    chosen: list[int]
    rejected: list[int]
    tools: list[int]


def _matching(table: Table, pattern: re.Pattern[str]) -> list[int]:
    return [index for index, name in enumerate(table.columns) if pattern.fullmatch(names.plain(name))]


def holds_pairs(table: Table, options: Reading) -> bool:
    chosen = _matching(table, _CHOSEN)
    rejected = _matching(table, _REJECTED)
    if not (chosen and rejected):
        return False
    if options.label_column:
        return set(asked_columns(table, options)[1]) <= {*chosen, *rejected}
    return not {names.plain(name) for name in table.columns} & set(names.SURE_LABEL)


def _find_columns(table: Table, options: Reading) -> _Columns:
    chosen, rejected = _matching(table, _CHOSEN), _matching(table, _REJECTED)
    if options.label_column:
        named = named_columns(table, "label_column", [name.strip() for name in options.label_column.split(",")])
        chosen, rejected = (named[:1], named[1:]) if len(set(named)) == len(named) == 2 else ([], [])
    if not (chosen and rejected):
        raise file_error(
            table.name,
            f"its columns ({listed(table.columns, 30)}) are in no layout of preference pairs, such as prompt, chosen "
            "and rejected. Set label_column to the two answers' columns, the better one first, as in good,bad. "
            + OR_TRANSFORM,
        )
    openai = [table.columns[index] for index in _matching(table, re.compile("inputmessages"))]
    prompt = find_layout(table, Reading(text_columns=options.text_columns or openai or None), needs_answer=False)
    if prompt and {*prompt.prompt} & {*chosen, *rejected}:
        raise file_error(
            table.name, "one column is both the prompt and an answer. Check text_columns and label_column."
        )
    return _Columns(prompt, chosen, rejected, _matching(table, re.compile("(input)?tools")))


def _answer(cells: list[str], columns: list[int], prompt: Layout | None, unused: set[str]) -> list[Message]:
    """Return the answer, after whatever the cell holds of the conversation before it."""
    column = next((index for index in columns if cells[index].strip()), columns[0])
    return messages_in(prompt.answer_in(cells, column) if prompt else cells[column], ANSWER, unused)


def _pair(columns: _Columns, cells: list[str], unused: set[str]) -> tuple[list[Message], str, str]:
    tools = any(cells[index].strip() not in ("", "[]") for index in columns.tools)
    prompt_columns = columns.prompt.prompt if columns.prompt else []
    for index in prompt_columns:
        match as_list(f"[{cells[index]}]"):
            case [{"messages": messages} as request]:  # OpenAI's input, from a file that keeps it in one cell
                cells[index] = as_json(messages)
                tools = tools or bool(request.get("tools"))
    *shared, chosen = _answer(cells, columns.chosen, columns.prompt, unused)
    *other, rejected = _answer(cells, columns.rejected, columns.prompt, unused)
    prompt = columns.prompt.read(cells, unused) if columns.prompt else []
    if tools or any("tool_calls" in message for message in (*prompt, *shared, chosen, rejected)):
        raise BadRow("it has tools or calls, which a preference pair cannot have here. Write them out as text.")
    if shared != other:
        raise BadRow("its two answers differ before their last message. Keep one message in each that differs.")
    if {chosen["role"], rejected["role"]} != {ANSWER}:
        raise BadRow(f'an answer does not end with a message of the role "{ANSWER}". Add one, or remove the row.')
    texts = chosen["content"], rejected["content"]
    if any(message["role"] == "user" for message in shared[:2]):  # the answers hold the whole conversation
        return shared, *texts
    if columns.prompt:
        return prompt + shared, *texts
    words = zip(*(re.findall(r"\S*\s", text) for text in texts), strict=False)
    start = sum(len(word) for word, _ in takewhile(lambda both: both[0] == both[1], words))
    return [{"role": "user", "content": texts[0][:start].rstrip()}], texts[0][start:], texts[1][start:]


def _pairs(table: Table, options: Reading, log: RowLog) -> Iterator[tuple[int, str, dict[str, str]]]:
    columns = _find_columns(table, options)
    name = table.name
    require_no_lists_of_texts(table, options, [*columns.chosen, *columns.rejected])
    used = [*columns.chosen, *columns.rejected, *columns.tools, *_matching(table, _SPEAKERS)]
    for row, cells in log.rows(table, used + (columns.prompt.columns if columns.prompt else [])):
        try:
            with reading_row(table, row, log.noted) as unused:
                prompt, chosen, rejected = _pair(columns, cells, unused)
        except InputError as error:
            log.irregular(table, row, error)
            continue
        if not (chosen.strip() and rejected.strip()):
            log.skipped.add("lacks one of its two answers", name, row)
        elif chosen.strip() == rejected.strip():
            log.skipped.add("has two equal answers", name, row)
        elif not any(message["content"].strip() for message in prompt):
            log.skipped.add("has no prompt", name, row)
        elif prompt[-1]["role"] == ANSWER:
            problem = "its prompt ends with an answer already. Remove that, or set text_columns."
            log.irregular(table, row, file_error(name, problem, row))
        else:
            yield row, json.dumps(prompt, ensure_ascii=False), {"chosen": chosen, "rejected": rejected}


def _shown_columns(table: Table, options: Reading) -> tuple[list[int], list[int]]:
    columns = _find_columns(table, options)
    return columns.prompt.prompt if columns.prompt else columns.chosen[:1], [columns.chosen[0], columns.rejected[0]]


def read_pairs(splits: dict[str, list[Table]], options: Reading, scratch: Path) -> ParsedDataset:
    return read_examples(splits, options, scratch, PAIRS, LABEL, _shown_columns, _pairs)
