"""What every file becomes: named columns, and rows of text that can be read again and again."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date, time
from typing import Any

from prefect_finetune.errors import InputError

MAX_CELL_CHARACTERS = 10_000_000
MAX_COLUMNS = 20_000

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


def file_error(file: str, problem: str, row: int | None = None) -> InputError:
    return InputError(f"{file}{f', row {row:,}' if row else ''}: {problem}")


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


def as_cell(value: Any) -> str:
    """Return a typed value as the text that a person would have typed. Lists and objects become JSON."""
    if isinstance(value, str):
        return value if value.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, date | time | bytes):
        return value.decode(errors="replace") if isinstance(value, bytes) else value.isoformat()
    return as_json(value) if isinstance(value, bool | list | dict) else str(value)
