"""A user's function that turns each record of any layout into none, one or several of a layout that is read."""

import json
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from prefect_finetune.data.reader.records import DECODER, MAX_DEPTH, is_too_deep, with_records
from prefect_finetune.data.reader.table import Table, as_cell, as_plain, file_error, require_few
from prefect_finetune.data.summary import Tally, data_rows
from prefect_finetune.formatting import counted, quoted
from prefect_finetune.spec.references import free_names

Transform = Callable[[Any], Any]


def _records(table: Table) -> Iterator[tuple[int, Any]]:
    if table.objects:
        return ((row, as_plain(record)) for row, record in table.objects())
    if table.batches:
        return enumerate((record for batch in table.batches() for record in batch.to_pylist()), 1)
    names = free_names(table.columns, [])
    # A stray cell may have shifted the others, and the function could not tell.
    for row, cells in table.rows():
        if len(cells) > len(names):
            problem = f"it has {len(cells)} cells and the table has {len(names)} columns."
            table.faults[row] = file_error(
                table.name, f"{problem} Put quotes around a text that holds the separator.", row
            )
    rows = (each for each in data_rows(table, Tally()) if each[0] not in table.faults)
    return ((row, dict(zip(names, cells, strict=True))) for row, cells in rows)


def _json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else as_cell(value)  # NumPy's values have it


def _applied(function: Transform, record: Any, file: str, row: int) -> list[str]:
    """Return the records that the function makes of one, as JSON."""
    try:
        given = function(record)
        is_several = isinstance(given, Iterable) and not isinstance(given, Mapping | str)
        made = [each for each in (given if is_several else [given]) if each is not None]
        lines = [json.dumps(each, default=_json_value) for each in made]
    except (Exception, SystemExit) as error:
        problem = f"transform failed ({type(error).__name__}: {error}). Mend it, or let it return None for such a row."
        raise file_error(file, problem, row) from None
    for each, line in zip(made, lines, strict=True):
        if not isinstance(each, dict):
            problem = f"transform gave {quoted(line)}. Let it return a dict, a list of dicts, or None."
            raise file_error(file, problem, row)
        if is_too_deep(each):
            raise file_error(file, f"transform gave a record over {MAX_DEPTH} levels deep. Flatten it.", row)
    return lines


def transformed(table: Table, function: Transform, scratch: Path) -> Table:
    """The function sees each record once, since the readers go over a table several times."""
    lines = array("q")
    count = 0
    dropped = 0
    with tempfile.NamedTemporaryFile("w", dir=scratch, delete=False) as copy:
        for row, record in _records(table):
            made = _applied(function, record, table.name, row)
            copy.writelines(f"{line}\n" for line in made)
            lines.extend([row] * len(made))
            count += 1
            dropped += not made
    require_few(table.faults, count + len(table.faults))
    if not lines:
        raise file_error(table.name, "transform gave no record for any of its rows. Let it return a dict.")
    if dropped:
        table.warnings.append(f"{table.name}: transform left out {counted(dropped, 'record')} of {count:,}.")
    has_several = len(lines) > count - dropped
    numbers = range(1, len(lines) + 1) if has_several else lines  # no two rows may share one

    def records() -> Iterator[tuple[int, Any]]:
        with Path(copy.name).open() as stream:
            yield from zip(numbers, map(DECODER.decode, stream), strict=True)

    made_table = with_records(table, records)
    made_table.facts = table.facts | {"format": f"{table.facts['format']}, transformed"}
    if has_several:
        made_table.origin = (table.name, lines)
        made_table.name = f"{table.name} as transformed"
    return made_table
