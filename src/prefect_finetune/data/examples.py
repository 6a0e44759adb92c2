"""From a dataset's files to rows of one text and what a model should give for it, counting all that is left out."""

import ast
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

from prefect_finetune.data.columns import choose_columns, named_columns
from prefect_finetune.data.names import JUDGEMENTS, is_number, plain, words
from prefect_finetune.data.reader.records import DECODER, MAX_DEPTH, flat, is_too_deep
from prefect_finetune.data.reader.table import Table, file_error
from prefect_finetune.data.summary import ParsedDataset, RowLog, Summary, Tally, data_rows
from prefect_finetune.data.tables import stored_schema, write_rows
from prefect_finetune.data.unlabelled import RowReader, read_unlabelled
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import DatasetSchema

_SAMPLE_ROWS = 500
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]++|[\]})])(\s++(?=['"\w\[{(.+-]))?""", re.DOTALL)


def _from_python(cell: str) -> Any:
    """NumPy puts no commas between items, and Python would join two such strings into one."""
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(_ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), cell))


def as_list(cell: str) -> list[Any] | None:
    """Return the list that a cell holds, as JSON, Python or NumPy writes one."""
    if not cell.lstrip().startswith("["):
        return None
    for parse in (DECODER.decode, _from_python):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(cell.strip())
            if isinstance(value, list) and not (len(cell) > 2 * MAX_DEPTH and is_too_deep(value)):
                return value
    return None


def columns_called(table: Table, names: tuple[str, ...]) -> list[int]:
    """Return the columns that have one of these plain names, in the order of the names."""
    own = [plain(name) if table.has_header else "" for name in table.columns]
    return [index for name in names for index, each in enumerate(own) if each == name]


def sample_of(table: Table, column: int) -> list[str]:
    """Return the cells of a column's first rows, without the empty ones."""
    rows = islice(data_rows(table, Tally()), _SAMPLE_ROWS)
    return list(filter(None, (cells[column].strip() for _, cells in rows)))


def holds_texts(table: Table, column: int) -> bool:
    """Whether a column's cells differ too much to be classes, and are no numbers."""
    cells = sample_of(table, column)
    return 2 * len(set(cells)) > len(cells) and not all(map(is_number, cells))


def holds_prose(table: Table, column: int) -> bool:
    return holds_texts(table, column) and mean(map(words, sample_of(table, column))) >= 3


def holds_lists(table: Table, column: int) -> bool:
    cells = sample_of(table, column)
    return 2 * sum(as_list(cell) is not None for cell in cells) > len(cells)


def holds_real_lists(table: Table, column: int) -> bool:
    """Whether some cells are lists, and not texts that look like one. Only a file with types can tell them apart."""
    name = table.columns[column]
    if table.batches:
        return bool(next(table.batches()).schema.field(column).type.num_fields) and holds_lists(table, column)
    if table.objects:
        values = (value for _, record in table.objects() for key, value in flat(record) if plain(key) == plain(name))
        return any(isinstance(value, list) for value in values)
    return holds_lists(table, column)


def require_no_lists(table: Table, columns: Iterable[int]) -> None:
    """Refuse columns that should hold a text each."""
    for column in columns:
        if holds_lists(table, column) and holds_real_lists(table, column):
            problem = f"column {quoted(table.columns[column])} holds lists, and a model reads texts."
            remedy = "Set text_columns to another, or join the items with transform=FILE.py:FUNCTION."
            raise file_error(table.name, f"{problem} {remedy}")


def judgement_columns(table: Table, used: Iterable[int]) -> list[int]:
    """Return the unread columns whose names say that they judge the rows, and which do not judge all alike."""
    named = set(columns_called(table, tuple(JUDGEMENTS))) - set(used)
    return [index for index in sorted(named) if _varies(table, index)]


def _varies(table: Table, column: int) -> bool:
    cells = (cells[column].strip().casefold() for _, cells in data_rows(table, Tally()))
    values = filter(None, cells)
    first = next(values, None)
    return any(value != first for value in values) and not holds_prose(table, column)


def require_no_judgement(table: Table, options: Reading, judging: list[int], settles: str) -> None:
    """Refuse to learn from rows that may be marked as bad, unless the user has named the columns as in `settles`."""
    if judging and not (options.text_columns or options.label_column):
        problem = f"{listed([table.columns[index] for index in judging])} may say that some rows are bad examples."
        remedy = f"Keep the good ones with transform=FILE.py:FUNCTION, or set {settles} to learn from all."
        raise file_error(table.name, f"{problem} {remedy}")


def has_labels(table: Table, options: Reading) -> bool:
    """Whether a classifier or a regressor could learn from the table."""
    try:
        return not holds_texts(table, choose_columns(table, options).labels[0])
    except InputError:
        return False


def joined(cells: list[str], columns: list[int]) -> str:
    return "\n\n".join(filter(None, (cells[index].strip() for index in columns)))


def in_their_order(table: Table, columns: list[int], roles: str) -> tuple[list[int], list[int]]:
    """Take two columns for the text and the label, and say so."""
    both = " and ".join(quoted(table.columns[index]) for index in columns)
    table.warnings.append(f"{table.name}: {both} are taken for {roles}. If not, set text_columns and label_column.")
    return columns[:1], columns[1:]


def asked_columns(table: Table, options: Reading) -> tuple[list[int], list[int]]:
    """Return the text and the label columns that the user has named, if any."""
    labels = [name.strip() for name in options.label_column.split(",")] if options.label_column else []
    texts = named_columns(table, "text_columns", options.text_columns or [])
    found = named_columns(table, "label_column", labels)
    if set(texts) & set(found):
        raise file_error(table.name, "one column is named twice. Check text_columns and label_column.")
    return texts, found


def read_inputs(
    tables: list[Table], options: Reading, scratch: Path, schema: DatasetSchema, label_type: Any, names: tuple[str, ...]
) -> ParsedDataset:
    """Read rows to predict. The text is in the columns that the user names, or in one with one of these names."""

    def reader(table: Table, noted: Tally) -> RowReader:
        columns = asked_columns(table, options)[0] or columns_called(table, names)[:1]
        columns = columns or choose_columns(table, options, needs_label=False).texts
        return RowReader(columns, lambda row, cells: [joined(cells, columns)])

    return read_unlabelled(tables, options, reader, schema, label_type, scratch)


def read_examples(
    splits: dict[str, list[Table]],
    options: Reading,
    scratch: Path,
    schema: DatasetSchema,
    label_type: Any,
    columns_of: Callable[[Table, Reading], tuple[list[int], list[int]]],
    rows_of: Callable[[Table, Reading, RowLog], Iterator[tuple[int, str, Any]]],
) -> ParsedDataset:
    """`columns_of` gives a table's text and label columns, or raises. `rows_of` gives numbers, texts and labels."""
    if idle := options.model_dump(include={"label_separator", "decimal"}, exclude_none=True):
        raise InputError(f"{min(idle)}: it applies to the labels of a classifier or a regressor. Leave it out.")
    log = RowLog(options)
    files = {}
    remarks = []

    def rows(split: str, optional: bool) -> Iterator[tuple[str, Any, int]]:
        for table in splits[split]:
            try:
                columns_of(table, options)
            except InputError:
                if optional:
                    continue
                raise
            for row, text, label in rows_of(table, options, log):
                yield text, label, log.keep(split, table, row)

    for split, tables in splits.items():
        optional = split.startswith("test") and len(splits) > 1
        write_rows(scratch / f"{split}.rows", stored_schema(schema.text_columns, label_type), rows(split, optional))
        if log.sizes[split]:
            files[split] = scratch / f"{split}.rows"
        elif optional:
            remarks.append(f"{tables[0].name} has no answers, so it is not scored. predict/batch can answer it.")
        else:
            why = "; ".join(f"{count:,} skipped ({reason})" for reason, count in log.skipped.counts.items())
            raise file_error(tables[0].name, f"none of its rows can be used: {why}. Check the columns.")
    first = next(iter(splits.values()))[0]
    texts, labels = ([first.columns[index] for index in each] for each in columns_of(first, options))
    decided = Summary(kind=schema.task, text_columns=texts, label_column=",".join(labels), labels={})
    return ParsedDataset(schema, label_type, files, log.summary(decided, remarks), log)
