"""What every file becomes: named columns, and rows of text that can be read again and again."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, time
from typing import Any

from prefect_finetune.errors import InputError

MAX_CELL_CHARACTERS = 10_000_000
MAX_COLUMNS = 20_000
OR_TRANSFORM = "For any other layout, set transform=FILE.py:FUNCTION."

Row = tuple[int, list[str]]
"""A row's number as a person would find it (its line, where there are lines), and its cells."""


class Digits(str):
    """A number in JSON, as it was written."""


@dataclass(eq=False)
class Table:
    name: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]
    """Every row below the header. Each has a cell for every column, and more only if it has stray ones."""
    facts: dict[str, Any]
    header: list[str] | None = None
    """The cells of the header of a grid, whose rows need not all be data."""
    warnings: list[str] = field(default_factory=list)
    has_header: bool = True
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """What the file calls the numbers in a column, if it says."""
    objects: Callable[[], Iterator[tuple[int, Any]]] | None = None
    """The same rows as they are in a JSON file."""
    batches: Callable[[], Iterator[Any]] | None = None
    """The same rows as they are in a Parquet or Arrow file."""
    likely_labels: list[str] = field(default_factory=list)
    """The columns that the file itself shows to be annotations."""
    faults: dict[int, InputError] = field(default_factory=dict)
    """Lines that are no row, by their number. It is complete once the rows have been read."""
    origin: tuple[str, Sequence[int]] | None = None
    """The file that the rows were made from and the line of each, if their numbers are not those lines."""

    def place_of(self, row: int) -> tuple[str, int]:
        return (self.origin[0], self.origin[1][row - 1]) if self.origin else (self.name, row)


def file_error(file: str, problem: str, row: int | None = None) -> InputError:
    return InputError(f"{file}{f', row {row:,}' if row else ''}: {problem}")


def require_few(faults: Mapping[int, InputError], rows: int) -> None:
    """A few irregular rows are accidents. More show that the file is not what it was taken for."""
    allowed = max(rows // 20, min(3, rows // 5))
    if len(faults) > allowed:
        others = f" Of its {rows:,} rows, {len(faults):,} are irregular, which is too many to skip."
        raise InputError(f"{faults[min(faults)]}{others if len(faults) > 1 else ''}")


def empty(file: str) -> InputError:
    return file_error(file, "it is empty. Export it again.")


def cell_too_long(file: str, row: int) -> InputError:
    return file_error(file, f"a cell or line is over the limit of {MAX_CELL_CHARACTERS:,} characters. Cut it.", row)


def as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    return value if isinstance(value, Digits) else as_cell(json.dumps(value, ensure_ascii=False, default=str))


def as_plain(value: Any) -> Any:
    """Return JSON with Python's own numbers."""
    if isinstance(value, dict):
        return {as_cell(key): as_plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(as_plain, value))
    if isinstance(value, Digits):
        return json.loads(value)
    return as_cell(value) if isinstance(value, str) else value


def as_cell(value: Any) -> str:
    """Return a typed value as the text that a person would have typed. Lists and objects become JSON."""
    if isinstance(value, str):
        return value if value.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, date | time | bytes):
        return value.decode(errors="replace") if isinstance(value, bytes) else value.isoformat()
    return as_json(value) if isinstance(value, bool | list | dict) else str(value)
