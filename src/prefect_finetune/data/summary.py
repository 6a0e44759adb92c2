"""The result of reading a dataset: its rows, what was decided, and every row and column that was left out."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

from pydantic import Field

from prefect_finetune.data.names import is_number
from prefect_finetune.data.reader.table import MAX_CELL_CHARACTERS, Row, Table, cell_too_long, file_error, require_few
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import counted, listed
from prefect_finetune.spec.groups import Groups
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import DatasetSchema, Record

_RULE = re.compile(r"\s*(:?-{3,}:?|={3,}|```\w*)?\s*")
_UNIT = re.compile(r"\s*(\(.*\)|\[[^'\"]*[a-z%][^'\"]*\])?\s*")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_SHEET_ERROR = re.compile(
    r"#(N/[ADB]|NV|SPILL!|CALC!|ERROR!|[¡¿]?(REF|BEZUG|VALUE|VALEUR|VALOR|WERT|NAME|NOM|NOMBRE|NUM|ZAHL|NULL|DIV/0)[!?])"
    r"|Err:5\d\d"
)


class SkippedRows(Record):
    reason: str
    rows: int
    first: str
    """The place of the first."""

    def __str__(self) -> str:
        return f"Skipped {counted(self.rows, 'row')} ({self.reason}), from {self.first}."


class Summary(Record):
    """What was decided and left out in reading some files, as `inspect` shows it. What does not apply stays unset."""

    rows: int = 0
    skipped: int = 0
    kind: str = ""
    text_columns: list[str] = Field(default_factory=list)
    label_column: str = ""
    """Several are joined by commas."""
    labels: dict[str, int] = Field(default_factory=dict)
    format: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    separator: str | None = None
    quote: str | None = None
    header: bool | None = None
    first_row: int | None = None
    columns: list[str] = Field(default_factory=list)
    unused_columns: list[str] = Field(default_factory=list)
    splits: dict[str, int] = Field(default_factory=dict)
    skipped_rows: list[SkippedRows] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    held_out: int = 0
    left_out: dict[str, int] | None = None
    """Scored rows per split that a model would have known. This and `held_out` are set once the rows are stored."""

    @property
    def own_text_columns(self) -> list[str] | None:
        """None if the texts were taken from a label's column, as a pair's prompt may be from its chosen answer."""
        return self.text_columns if set(self.text_columns) - set(self.label_column.split(",")) else None

    @property
    def remarks(self) -> list[str]:
        """All that a person should know of how their files were read."""
        unused = self.unused_columns
        unread = [f"The model does not read {counted(len(unused), 'column')}: {listed(unused, 50)}."] if unused else []
        return [*map(str, self.skipped_rows), *self.warnings, *unread]


@dataclass
class Tally:
    """Rows counted by reason, with the place of the first."""

    counts: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, str] = field(default_factory=dict)

    def add(self, reason: str, file: str, row: int) -> None:
        if reason not in self.counts:
            self.counts[reason] = 0
            self.firsts[reason] = f"row {row:,} of {file}"
        self.counts[reason] += 1


def _is_total(cells: list[str]) -> bool:
    first, *rest = (cell.strip() for cell in cells if cell.strip())
    return bool(_TOTAL.fullmatch(first)) and all(map(is_number, rest)) and rest not in (["0"], ["1"])


def as_meant(table: Table, cell: str) -> str:
    """A formula's error is no value, and the line ends in a sheet's cells are those of the system that saved it."""
    if len(cell) < 20 and _SHEET_ERROR.fullmatch(cell.strip()):
        return ""
    if "\r" in cell and table.facts["format"] in ("delimited", "xlsx"):
        return cell.replace("\r\n", "\n").replace("\r", "\n")
    return cell


def data_rows(table: Table, skipped: Tally) -> Iterator[Row]:
    """Yield a table's rows without what only lays a grid out. An empty row holds nothing, and is not counted."""
    header = table.header
    if header is None:
        yield from table.rows()
        return

    def filled() -> Iterator[Row]:
        for number, cells in table.rows():
            start = "".join(cells).lstrip()[:1]
            if start and start in ":-=`" and all(map(_RULE.fullmatch, cells)):
                skipped.add("is a ruled line", table.name, number)
            elif start:
                yield number, cells

    end: Row = (0, [])
    for place, (row, following) in enumerate(pairwise(chain(filled(), [end]))):
        number, cells = row
        if header and cells[: len(header)] == header:
            skipped.add("repeats the header", table.name, number)
        elif header and not place and all(map(_UNIT.fullmatch, cells)):
            skipped.add("holds units", table.name, number)
        elif following is end and _is_total(cells):
            skipped.add("is a total", table.name, number)
        else:
            yield number, cells


class RowLog:
    """What became of each row and column of a dataset's files."""

    def __init__(self, options: Reading) -> None:
        self._options = options
        self.skipped = Tally()
        self.noted = Tally()
        self._faults = defaultdict[Table, dict[int, InputError]](dict)
        self.sizes = Counter[str]()
        self.others: dict[Table, list[int]] = {}
        """The columns that no model reads."""
        self.kept = defaultdict[str, dict[Table, "array[int]"]](lambda: defaultdict(lambda: array("q")))
        """The numbers of each split's rows."""

    def rows(self, table: Table, used: Iterable[int], every: bool = False, verbatim: bool = False) -> Iterator[Row]:
        """With `every`, no row may be skipped. With `verbatim`, cells stay as they are, since offsets count them."""
        width = len(table.columns)
        self.others[table] = sorted(set(range(width)) - set(used))
        count = 0
        for row, cells in table.rows() if every else data_rows(table, self.skipped):
            count += 1
            if max(map(len, cells), default=0) > MAX_CELL_CHARACTERS:
                raise cell_too_long(table.name, row)
            if len(cells) > width:  # stray cells may have shifted the others
                if not (self._options.text_columns or self._options.label_column):
                    problem = (
                        f"it has {len(cells)} cells and the table has {width} columns. Put quotes around a text that "
                        "holds the separator, or set text_columns and label_column to ignore what lies outside them."
                    )
                    if every:
                        raise file_error(table.name, problem, row)
                    self.irregular(table, row, file_error(table.name, problem, row))
                    continue
                self.noted.add("had stray cells outside the table's columns, which were ignored", table.name, row)
            yield row, cells if verbatim else [as_meant(table, cell) for cell in cells]
        for row, error in table.faults.items():
            if every:
                raise error
            self.irregular(table, row, error)
        self.require_regular(table, count + len(table.faults))

    def irregular(self, table: Table, row: int, error: InputError) -> None:
        """Skip a row that cannot be read. `error` refuses the file if there are more than a few such rows."""
        self._faults[table][row] = error
        self.skipped.add("is irregular", table.name, row)

    def require_regular(self, table: Table, rows: int) -> None:
        require_few(self._faults[table], rows)

    def require_none_irregular(self) -> None:
        for faults in self._faults.values():
            require_few(faults, 0)

    def keep(self, split: str, table: Table, row: int) -> int:
        """Return the row's place in its split."""
        self.kept[split][table].append(row)
        self.sizes[split] += 1
        return self.sizes[split] - 1

    def kept_rows(self, split: str) -> Iterator[tuple[Table, int, list[str]]]:
        """Read a split's rows again, as they are in their files."""
        for table, numbers in self.kept[split].items():
            rows = table.rows()
            for number, repeats in groupby(numbers):  # one row of a file may have given several
                found = next(row for row in rows if row[0] == number)
                yield from ((table, *found) for _ in repeats)

    def summary(self, decided: Summary, warnings: Iterable[str] = ()) -> Summary:
        """`decided` has the kind, the columns that were chosen and the labels."""
        first = next(iter(self.others))
        skipped = self.skipped
        noted = self.noted
        unused = dict.fromkeys(table.columns[index] for table, each in self.others.items() for index in each)
        skips = [SkippedRows(reason=why, rows=n, first=skipped.firsts[why]) for why, n in skipped.counts.items()]
        return Summary(
            **decided.as_json(),
            **first.facts,
            rows=self.sizes.total(),
            skipped=sum(skipped.counts.values()),
            columns=first.columns,
            unused_columns=list(unused),
            splits=dict(self.sizes),
            skipped_rows=skips,
            warnings=[
                *dict.fromkeys(warning for table in self.others for warning in table.warnings),
                *warnings,
                *(f"An irregular row was skipped: {each[min(each)]}" for each in self._faults.values() if each),
                *(f"{counted(n, 'row')} {what}, from {noted.firsts[what]}." for what, n in noted.counts.items()),
            ],
        )


@dataclass
class ParsedDataset:
    schema: DatasetSchema
    label_type: Any
    """Of Arrow."""
    files: dict[str, Path]
    """Each split's rows, in the stored form."""
    summary: Summary
    log: RowLog | None = None
    extras: list[Path] = field(default_factory=list)
    """Files to store beside the splits."""
    groups: Groups | None = None
    """Of the training rows, if they come from a stored dataset that has some."""
