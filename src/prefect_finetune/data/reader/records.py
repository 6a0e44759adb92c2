"""JSON and JSON Lines. Numbers keep the digits that they were written with."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from prefect_finetune.data.reader.layout import lay_out
from prefect_finetune.data.reader.table import (
    MAX_COLUMNS,
    OR_TRANSFORM,
    Digits,
    Row,
    Table,
    as_cell,
    empty,
    file_error,
    require_few,
)
from prefect_finetune.data.reader.text import Text
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed
from prefect_finetune.spec.reading import Reading

MAX_DEPTH = 100
MAX_DOCUMENT_BYTES = 2**30
_OPENING_ROLES = ("system", "user", "human")
DECODER = json.JSONDecoder(parse_float=Digits, parse_int=Digits, parse_constant=lambda _: None, strict=False)
Records = Callable[[], Iterator[tuple[int, Any]]]


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def _parse(source: str, name: str, line: int) -> Any:
    try:
        value = DECODER.decode(source)
        if source.count("[") + source.count("{") <= MAX_DEPTH or not is_too_deep(value):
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


def _is_annotated_text(value: Any) -> bool:
    """Whether it is a text and its annotations, as spaCy pairs them."""
    return isinstance(value, list) and list(map(type, value)) == [str, dict]


def _entries(document: Any, name: str, is_transformed: bool) -> list[Any]:
    """Return the rows of a document: a list, a list under one key, or one of pandas's layouts."""
    if not (isinstance(document, dict) and document):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = {key: value[0] for key, value in lists.items() if isinstance(value[0], dict)}
    if any(row.get("role", row.get("from")) in _OPENING_ROLES and "label" not in row for row in tables.values()):
        return [document]  # one conversation, whose messages are not rows
    if {"columns", "data"} <= lists.keys():
        if is_transformed:
            return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
        return [document["columns"], *document["data"]]
    if any(map(_is_annotated_text, lists.get("annotations", ()))):
        return list(filter(None, lists["annotations"]))
    if len(tables) > 1 and is_transformed:
        return [document]
    if len(tables) > 1:
        problem = f"it holds several lists of rows ({listed([*tables])}). Save each in a file of its own."
        raise file_error(name, f"{problem} {OR_TRANSFORM}")
    if tables:
        return lists[min(tables)]
    if len(lists) == len(values) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if not all(isinstance(value, dict) and value.keys() & values[0].keys() for value in values):
        return [document]
    by_column = all(key.isdigit() for key in values[0])
    return [{name: cells.get(key) for name, cells in document.items()} for key in values[0]] if by_column else values


def flat(record: dict[str, Any], whole: Collection[str] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and key not in whole:
            yield from flat(value, (), f"{prefix}{key}.")
        else:
            yield prefix + key, value


def table_of(name: str, records: Records, facts: dict[str, Any], whole: Collection[str] = ()) -> Table:
    """Spread objects over columns. Nested keys are joined with dots, except below the keys in `whole`."""
    places = dict[str, int]()
    columns = dict[str, str]()
    for number, record in records():
        for key in (key for key, _ in flat(record, whole) if key not in places):
            columns.setdefault(key.strip().casefold(), as_cell(key.strip()))  # "Label" and "label" are one column
            places[key] = list(columns).index(key.strip().casefold())
            if len(places) > MAX_COLUMNS:
                raise file_error(name, f"it has more than the limit of {MAX_COLUMNS:,} keys. Use fixed keys.", number)

    def rows() -> Iterator[Row]:
        for number, record in records():
            cells = [""] * len(columns)
            for key, value in flat(record, whole):
                cell = as_cell(value)
                if cell and cells[places[key]] not in ("", cell):
                    raise file_error(name, f'"{key}" is there twice, in different spellings. Rename one.', number)
                cells[places[key]] = cell or cells[places[key]]
            yield number, cells

    return Table(name, list(columns.values()), rows, facts, objects=records)


def with_records(table: Table, records: Records, whole: Collection[str] = ()) -> Table:
    """Return a table of other records from the same file."""
    made = table_of(table.name, records, table.facts, whole)
    return replace(made, warnings=table.warnings, faults=table.faults, origin=table.origin)


def read_json(text: Text, options: Reading) -> Table:
    name = text.name
    faults = dict[int, InputError]()

    def each_line() -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(text.lines(), 1):
            if line.strip():
                try:
                    yield number, _parse(line.strip().removesuffix(","), name, number)
                except InputError as error:
                    faults[number] = error

    records: Records = each_line
    facts = {"format": "JSON Lines" if _is_one_per_line(text) else "JSON"}
    if facts["format"] == "JSON":
        if text.file.path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise file_error(name, "one JSON document is read whole, up to a limit of 1 GiB. Save it as JSON Lines.")
        document = _parse("".join(text.lines(MAX_DOCUMENT_BYTES)), name, 1)
        records = partial(enumerate, _entries(document, name, bool(options.transform)), 1)
    first = next(records(), None)
    if first is None:
        raise faults[min(faults)] if faults else empty(name)
    if options.transform:  # which takes records of any shape
        return Table(name, [], lambda: iter(()), facts, objects=records, faults=faults)
    is_grid = isinstance(first[1], list) and not _is_annotated_text(first[1])

    def checked() -> Iterator[tuple[int, Any]]:
        count = 0
        for number, record in records():
            if not is_grid and _is_annotated_text(record):
                record = {"text": record[0], **record[1]}
            if isinstance(record, list if is_grid else dict):
                count += 1
                yield number, list(map(as_cell, record)) if is_grid else record
            else:
                problem = 'it should be an object, such as {"text": "...", "label": "..."}.'
                faults[number] = file_error(name, f"{problem} {OR_TRANSFORM}", number)
        require_few(faults, count + len(faults))

    table = lay_out(name, checked, options, facts) if is_grid else table_of(name, checked, facts)
    table.faults = faults
    return table
