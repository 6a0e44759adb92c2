"""Rows to predict: what the model reads of each, and all their columns as they came, to go into the output."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from prefect_finetune.data.reader.table import Table, as_plain, file_error
from prefect_finetune.data.summary import ParsedDataset, RowLog, Summary, Tally
from prefect_finetune.data.tables import in_batches, stored_schema, write_rows
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import INPUT_FILE, DatasetSchema, free_names

_JSON = pa.json_(pa.large_string())
_ARROW_TYPES = {str: pa.large_string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


def _from_objects(tables: list[Table]) -> Iterator[Any]:
    """A key with one type of value becomes a column of that type. Any other is kept as JSON."""

    def objects() -> Iterator[dict[str, Any]]:
        return (as_plain(each) for table in tables if table.objects for _, each in table.objects())

    types = defaultdict[str, set[type]](set)
    for each in objects():
        for key, value in each.items():
            types[key].add(list if type(value) is int and abs(value) >= 2**63 else type(value))
    schema = {}
    for key, seen in types.items():
        first, *others = seen - {type(None)} or {str}
        schema[key] = _JSON if others else _ARROW_TYPES.get(first, _JSON)

    def column(key: str, batch: list[dict[str, Any]]) -> Any:
        values = [each.get(key) for each in batch]
        if schema[key] == _JSON:
            values = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
        return pa.array(values, schema[key])

    for batch in in_batches(objects()):
        yield pa.record_batch({key: column(key, batch) for key in schema})


def _as_they_came(tables: list[Table]) -> Iterator[Any]:
    if all(table.objects for table in tables):
        yield from _from_objects(tables)
        return
    for table in tables:
        names = free_names(table.columns, [])
        if table.batches:
            for batch in table.batches():
                columns = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns]
                yield pa.record_batch(columns, names=names)
            continue
        for batch in in_batches(cells[: len(names)] for _, cells in table.rows()):
            yield pa.record_batch([pa.array(c, pa.large_string()) for c in zip(*batch, strict=True)], names=names)


def _write_input(tables: list[Table], file: Path) -> None:
    batches = _as_they_came(tables)
    first = next(batches)
    with pa.ipc.new_file(str(file), first.schema) as writer:
        for batch in chain([first], batches):
            if batch.schema != first.schema:
                raise file_error(tables[0].name, "the files beside it have other columns. Give one file at a time.")
            writer.write_batch(batch)


class RowReader(NamedTuple):
    columns: list[int]
    read: Callable[[int, list[str]], list[str]]
    """From a row's number and cells to the texts that are stored."""
    empty: str = ""
    """What is stored for a text that holds nothing."""
    verbatim: bool = False


def read_unlabelled(
    tables: list[Table],
    options: Reading,
    reader_for: Callable[[Table, Tally], RowReader],
    schema: DatasetSchema,
    label_type: Any,
    scratch: Path,
) -> ParsedDataset:
    """No row is left out, so the output lines up with the input."""
    first = tables[0]
    log = RowLog(options)
    filled = 0

    def rows() -> Iterator[tuple[Any, ...]]:
        nonlocal filled
        for table in tables:
            reader = reader_for(table, log.noted)
            used = range(len(table.columns))  # all go into the output
            for row, cells in log.rows(table, used, every=True, verbatim=reader.verbatim):
                texts = reader.read(row, cells)
                if set(texts) == {reader.empty}:
                    log.noted.add("had no text, and will get no prediction", table.name, row)
                else:
                    filled += 1
                yield *texts, None, log.keep("test", table, row)

    write_rows(scratch / "test.rows", stored_schema(schema.text_columns, label_type), rows())
    if not filled:
        raise file_error(first.name, "none of its rows has a text. Check text_columns.")
    _write_input(tables, scratch / INPUT_FILE)
    read = [first.columns[index] for index in reader_for(first, Tally()).columns]
    summary = log.summary(Summary(kind="unlabelled", text_columns=read))
    return ParsedDataset(schema, label_type, {"test": scratch / "test.rows"}, summary, extras=[scratch / INPUT_FILE])
