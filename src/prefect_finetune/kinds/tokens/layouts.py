"""Which columns hold the text and its marks, and in what form."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, pairwise
from typing import Any, Literal, NamedTuple

from prefect_finetune.data.examples import as_list, asked_columns, columns_called, sample_of
from prefect_finetune.data.names import TAG_NAMES, TOKEN_NAMES, are_tags, plain
from prefect_finetune.data.reader.table import OR_TRANSFORM, Row, Table, file_error
from prefect_finetune.data.studio import annotations_in, value_of
from prefect_finetune.data.summary import Tally, data_rows
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.spec.reading import Reading

# Plain names, in order of preference.
TEXT_NAMES = ("text", "datatext", "data", "content", "sentence")
_SPAN_NAMES = ("spans", "entities", "label", "labels", "annotations", "ents")
_SENTENCE_ID = re.compile(r"(sent|sentence)(id|idx|index|no|nr|num|number)?")
_ROWS_SEARCHED = 2000


class Layout(NamedTuple):
    form: Literal["spans", "lists", "lines"]
    """Character spans, a list of tokens with one of tags, or a row for each token."""
    text: int
    marks: list[int]
    """The columns that could hold them, the likeliest first."""


def items_in(cell: str) -> list[Any]:
    items = as_list(cell)
    return cell.split() if items is None else items


def _is_span(item: Any) -> bool:
    if not isinstance(item, dict):
        return isinstance(item, list) and len(item) > 2
    values = (value_of(result) for results in annotations_in([item]) for result in results)
    return bool(item.keys() & {"start", "start_offset"}) or any("start" in value for value in values)


def _holds_spans(table: Table, column: int) -> bool:
    """It looks past the first rows, which may have no entity."""
    cells = (cells[column] for _, cells in data_rows(table, Tally()))
    marked = islice((cell for cell in cells if cell.strip() not in ("", "[]")), _ROWS_SEARCHED)
    return any(_is_span(item) for cell in marked for item in as_list(cell) or ())


def holds_iob(table: Table, column: int) -> bool:
    tags = [str(tag) for cell in sample_of(table, column) for tag in items_in(cell)]
    return are_tags(tags)


def _entity_tags(table: Table, column: int) -> int:
    """Count a column's marked tokens. Of nested layers the outer has most, and a parser's chunks are no entities."""
    tags = [tag for tag in sample_of(table, column) if tag.upper() != "O"]
    return 0 if {"B-NP", "I-NP"} & set(tags) else len(tags)


def token_column(table: Table, options: Reading) -> int | None:
    """Return the column of tokens, if each row has just one."""
    found = asked_columns(table, options)[0] or columns_called(table, TOKEN_NAMES[:5])
    is_conll = is_conll_file(table)
    if not (found or table.has_header):
        columns = range(min(3, len(table.columns)))
        found = [n for n in columns if not (all(map(str.isdigit, sample_of(table, n))) or holds_iob(table, n))]
    if not found or is_conll:
        return next(iter(found), 0 if is_conll else None)
    cells = sample_of(table, found[0])
    return found[0] if sum(len(cell.split()) == 1 and not as_list(cell) for cell in cells) > 0.9 * len(cells) else None


def is_conll_file(table: Table) -> bool:
    return bool(table.facts["format"] == "CoNLL")


def find_layout(table: Table, options: Reading) -> Layout | None:
    texts, marks = asked_columns(table, options)
    spans = [index for index in marks or columns_called(table, _SPAN_NAMES) if _holds_spans(table, index)]
    found = texts or columns_called(table, TEXT_NAMES)
    if spans and found:
        return Layout("spans", found[0], spans[:1])
    named = columns_called(table, TAG_NAMES)
    tokens = token_column(table, options)
    if tokens is not None:
        others = [index for index in range(len(table.columns)) if index != tokens]
        iob = [index for index in reversed(others[:10]) if holds_iob(table, index)]
        iob.sort(key=lambda index: _entity_tags(table, index), reverse=True)
        return Layout("lines", tokens, marks or iob or named[:1] or (others if len(others) == 1 else []))
    found = texts or columns_called(table, TOKEN_NAMES)
    return Layout("lists", found[0], marks or named) if found else None


def require_layout(table: Table, options: Reading) -> Layout:
    if len(options.text_columns or ()) > 1 and len(asked_columns(table, options)[0]) > 1:
        raise file_error(table.name, "entities are marked in one text. Set text_columns to one column.")
    layout = find_layout(table, options)
    if layout and layout.marks:
        return layout
    raise file_error(
        table.name,
        f"its columns ({listed(table.columns, 30)}) are in no layout of entities, such as tokens and tags, or text and "
        "spans. Set text_columns to the tokens or the text, and label_column to the tags or the spans. " + OR_TRANSFORM,
    )


def _numbers_sentences(values: list[str]) -> bool:
    """Whether each value holds for a run of rows, and then never returns."""
    runs = [value for value, _ in groupby(filter(None, values))]
    return 1 < len(runs) == len(set(runs)) <= len(values) / 2


def _numbers_tokens(values: list[str]) -> bool:
    """Whether the values count up, and start again."""
    if not all(value.isdecimal() and len(value) < 9 for value in values):
        return False
    restarts = {after for before, after in pairwise(map(int, values)) if after != before + 1}
    return restarts in ({0}, {1}) and len(set(values)) > 2


def _sentence_marks(table: Table, read: list[int]) -> tuple[list[int], list[int]]:
    """Return the columns that number the sentences, and those that number each sentence's tokens."""
    unread = [index for index in range(len(table.columns)) if index not in read]
    named = [index for index in unread if _SENTENCE_ID.fullmatch(plain(table.columns[index]))]
    rows = list(islice(data_rows(table, Tally()), _ROWS_SEARCHED))
    has_gaps = any(after > before + 1 for (before, _), (after, _) in pairwise(rows) if before + 1 not in table.faults)
    if named or has_gaps:
        return named[:1], []
    values = {index: [cells[index].strip() for _, cells in rows] for index in unread}
    ids = [index for index in unread if _numbers_sentences(values[index])]
    counters = [index for index in unread if _numbers_tokens(values[index])]
    for index in ids + counters:
        table.warnings.append(
            f"{table.name}: column {quoted(table.columns[index])} is taken to show where sentences end. "
            "If another does, call that sentence_id."
        )
    return ids, counters


def sentences(table: Table, rows: Iterable[Row], read: list[int]) -> Iterator[list[Row]]:
    """Group rows of one token each. A sentence ends at an empty row, or where a column besides those `read` says."""
    ids, counters = _sentence_marks(table, read)
    group = list[Row]()
    for number, cells in rows:
        if group:
            last = group[-1][0]
            has_gap = any(between not in table.faults for between in range(last + 1, number))
            has_new_id = any(cells[index] not in ("", group[0][1][index]) for index in ids)
            has_same_id = any(cells[index] == group[0][1][index] != "" for index in ids)
            if (
                (has_gap and not has_same_id)
                or has_new_id
                or any(cells[index] == group[0][1][index] for index in counters)
            ):
                yield group
                group = []
        group.append((number, cells))
    if group:
        yield group
