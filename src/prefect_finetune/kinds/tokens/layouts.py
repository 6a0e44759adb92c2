"""Which columns hold the text and its marks, and in what form."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from prefect_finetune.data.examples import as_list, asked_columns, columns_called, sample_of
from prefect_finetune.data.names import TAG, TAG_NAMES, TOKEN_NAMES
from prefect_finetune.data.reader.table import Row, Table, file_error
from prefect_finetune.formatting import listed
from prefect_finetune.spec.reading import Reading

# Plain names, in order of preference.
TEXT_NAMES = ("text", "datatext", "data", "content", "sentence")
_SPAN_NAMES = ("spans", "entities", "label", "labels", "annotations", "ents")
_SENTENCE_IDS = ("sentenceid", "sentid", "sentenceidx", "sentencenumber", "sentence")


class Layout(NamedTuple):
    form: Literal["spans", "lists", "lines"]
    """Character spans, a list of tokens with one of tags, or a row for each token."""
    text: int
    marks: list[int]
    """The columns that could hold them, the likeliest first."""


def items_in(cell: str) -> list[Any]:
    items = as_list(cell)
    return cell.split() if items is None else items


def holds_lists(table: Table, column: int) -> bool:
    cells = sample_of(table, column)
    return 2 * sum(as_list(cell) is not None for cell in cells) > len(cells)


def _holds_spans(table: Table, column: int) -> bool:
    items = (item for cell in sample_of(table, column) for item in as_list(cell) or ())
    keys = {"start", "start_offset", "result"}
    return any(keys & item.keys() if isinstance(item, dict) else isinstance(item, list) and item[2:] for item in items)


def holds_iob(table: Table, column: int) -> bool:
    tags = [str(tag) for cell in sample_of(table, column) for tag in items_in(cell)]
    return sum(bool(TAG.fullmatch(tag)) for tag in tags) > 0.9 * len(tags) and not {"O", "o"}.isdisjoint(tags)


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
        "spans. Set text_columns to the tokens or the text, and label_column to the tags or the spans.",
    )


def sentences(table: Table, rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Group rows of one token each. A sentence ends at an empty row, or where a new sentence id appears."""
    ids = columns_called(table, _SENTENCE_IDS)[:1]
    group = list[Row]()
    for number, cells in rows:
        if group and (number > group[-1][0] + 1 or any(cells[n] not in ("", group[0][1][n]) for n in ids)):
            yield group
            group = []
        group.append((number, cells))
    if group:
        yield group
