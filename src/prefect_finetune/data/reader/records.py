"""JSON and JSON Lines. Numbers keep the digits that they were written with."""

import json
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from prefect_finetune.data.reader.layout import lay_out
from prefect_finetune.data.reader.table import MAX_COLUMNS, Digits, Row, Table, as_cell, empty, file_error
from prefect_finetune.data.reader.text import Text
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed
from prefect_finetune.spec.reading import Reading

MAX_DEPTH = 100
MAX_DOCUMENT_BYTES = 2**30
_OPENING_ROLES = ("system", "user", "human")
DECODER = json.JSONDecoder(parse_float=Digits, parse_int=Digits, parse_constant=lambda _: None, strict=False)
Records = Callable[[], Iterator[tuple[int, Any]]]


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, inner), default=0)


def _parse(source: str, name: str, line: int) -> Any:
    try:
        value = DECODER.decode(source)
        if source.count("[") + source.count("{") <= MAX_DEPTH or _depth(value) <= MAX_DEPTH:
            return value
    except json.JSONDecodeError as error:
        problem = f"it is not valid JSON ({error.msg}, column {error.colno}). Mend it there."
        raise file_error(name, problem, line + error.lineno - 1) from None
    except RecursionError:
        pass
    raise file_error(name, f"its JSON is nested deeper than the limit of {MAX_DEPTH}. Flatten it.", line)


def _is_one_per_line(text: Text) -> bool:
    lines = (line for line in text.lines(MAX_DOCUMENT_BYTES) if line.strip())
    first = next(lines, "")
    second = next(lines, "")
    try:
        return bool(second) and _parse(first.strip().removesuffix(","), "", 1) is not None
    except InputError:
        return first.lstrip().startswith("{") and second.startswith("{")  # its first row is damaged


def _entries(document: Any, name: str) -> list[Any]:
    """Return the rows of a document: a list, a list under one key, or one of pandas's layouts."""
    if not (isinstance(document, dict) and document):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = {key: value[0] for key, value in lists.items() if isinstance(value[0], dict)}
    if any(row.get("role", row.get("from")) in _OPENING_ROLES and "label" not in row for row in tables.values()):
        return [document]  # one conversation, whose messages are not rows
    if {"columns", "data"} <= lists.keys():
        return [document["columns"], *document["data"]]
    if len(tables) > 1:
        raise file_error(name, f"it holds several lists of rows ({listed([*tables])}). Save each in a file of its own.")
    if tables:
        return lists[min(tables)]
    if len(lists) == len(values) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if not all(isinstance(value, dict) and value.keys() & values[0].keys() for value in values):
        return [document]
    by_column = all(key.isdigit() for key in values[0])
    return [{name: cells.get(key) for name, cells in document.items()} for key in values[0]] if by_column else values


def _flat(record: dict[str, Any], whole: Collection[str] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and key not in whole:
            yield from _flat(value, (), f"{prefix}{key}.")
        else:
            yield prefix + key, value


def table_of(name: str, records: Records, facts: dict[str, Any], whole: Collection[str] = ()) -> Table:
    """Spread objects over columns. Nested keys are joined with dots, except below the keys in `whole`."""
    places = dict[str, int]()
    columns = dict[str, str]()
    for number, record in records():
        for key in (key for key, _ in _flat(record, whole) if key not in places):
            columns.setdefault(key.strip().casefold(), as_cell(key.strip()))  # "Label" and "label" are one column
            places[key] = list(columns).index(key.strip().casefold())
            if len(places) > MAX_COLUMNS:
                raise file_error(name, f"it has more than the limit of {MAX_COLUMNS:,} keys. Use fixed keys.", number)

    def rows() -> Iterator[Row]:
        for number, record in records():
            cells = [""] * len(columns)
            for key, value in _flat(record, whole):
                cell = as_cell(value)
                if cell and cells[places[key]] not in ("", cell):
                    raise file_error(name, f'"{key}" is there twice, in different spellings. Rename one.', number)
                cells[places[key]] = cell or cells[places[key]]
            yield number, cells

    return Table(name, list(columns.values()), rows, facts, objects=records)


def read_json(text: Text, options: Reading) -> Table:
    def each_line() -> Iterator[tuple[int, Any]]:
        lines = enumerate((line.strip().removesuffix(",") for line in text.lines()), 1)
        return ((number, _parse(line, text.name, number)) for number, line in lines if line)

    records: Records = each_line
    name = text.name
    facts = {"format": "JSON Lines" if _is_one_per_line(text) else "JSON"}
    if facts["format"] == "JSON":
        if text.file.path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise file_error(name, "one JSON document is read whole, up to a limit of 1 GiB. Save it as JSON Lines.")
        document = _parse("".join(text.lines(MAX_DOCUMENT_BYTES)), name, 1)
        records = partial(enumerate, _entries(document, name), 1)
    first = next(records(), None)
    if first is None:
        raise empty(name)
    is_grid = isinstance(first[1], list)

    def checked() -> Iterator[tuple[int, Any]]:
        for number, record in records():
            if not isinstance(record, list if is_grid else dict):
                raise file_error(name, 'it should be an object, such as {"text": "...", "label": "..."}.', number)
            yield number, list(map(as_cell, record)) if is_grid else record

    return lay_out(name, checked, options, facts) if is_grid else table_of(name, checked, facts)
