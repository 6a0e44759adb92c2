"""Which rows are held out for scoring."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache, partial

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from prefect_finetune.data.columns import named_columns
from prefect_finetune.data.families import Prints, fingerprint
from prefect_finetune.data.reader.table import Table, file_error
from prefect_finetune.data.summary import ParsedDataset
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import quoted
from prefect_finetune.spec.groups import Groups, newest_rows

Mask = NDArray[np.bool_]
Cells = Callable[[], Iterator[tuple[Table, int, str]]]
_DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.])(\d\d?)\2\d\d(\d\d)?(?!\d)")


@dataclass(frozen=True)
class HoldOut:
    fraction: float
    seed: int
    by_order: bool = False
    group_column: str | None = None
    time_column: str | None = None


def _by_order(prints: Prints, strata: NDArray[np.int32], plan: HoldOut) -> Mask:
    """A row's side depends only on the rows before it, so appending changes none.

    Each stratum's new families are cut into runs of 1/fraction, and one of each run is drawn. A repeat follows
    its first occurrence. The first run always gives its second family, so a class of two is on both sides.
    """
    _, first, inverse = np.unique(prints, return_index=True, return_inverse=True)
    firsts = np.sort(first)
    drawn = np.zeros(len(prints), dtype=bool)
    by_stratum = firsts[np.argsort(strata[firsts], kind="stable")]
    for rows in np.split(by_stratum, np.flatnonzero(np.diff(strata[by_stratum])) + 1):
        edges = np.ceil(np.arange(int(len(rows) * plan.fraction) + 2) / plan.fraction - 1e-9).astype(np.int64)
        # Seeded by the stratum's first text: its number changes when a new class sorts before it.
        chance = np.random.RandomState([plan.seed, int(prints[rows[0]]) % 2**32])
        picks = edges[:-1] + (chance.random_sample(len(edges) - 1) * np.diff(edges)).astype(np.int64)
        picks[0] = 1
        drawn[rows[picks[picks < len(rows)]]] = True
    return drawn[first][inverse]


def _by_content(prints: Prints, classes: list[list[int]], plan: HoldOut) -> Mask:
    """Each group draws a lot of its own. Where a side would lack a class, it gets that class's nearest lot."""
    distinct, group, sizes = np.unique(prints, return_inverse=True, return_counts=True)
    lots = np.array([fingerprint([str(plan.seed), str(each)]) / 2**64 for each in distinct])
    lots += sizes > plan.fraction * len(prints)  # one group must not be all that is scored
    held = lots <= plan.fraction
    members_of = defaultdict[int, set[int]](set)
    for number, own in zip(group.tolist(), classes, strict=True):
        for each in own:
            members_of[each].add(number)
    by_lot = [sorted(members, key=lots.__getitem__) for members in [*members_of.values(), range(len(lots))]]
    for members in by_lot:
        held[members[0]] |= len(members) > 1 and not held[members].any()
    for members in by_lot:
        held[members[-1]] &= not held[members].all()
    return held[group]


def _cells(rows: ParsedDataset, option: str, name: str) -> Iterator[tuple[Table, int, str]]:
    assert rows.log
    column = lru_cache(lambda table: named_columns(table, option, [name])[0])
    return ((table, row, cells[column(table)].strip()) for table, row, cells in rows.log.kept_rows("train"))


def _is_day_first(cells: Cells) -> bool:
    doubt = None
    for table, row, cell in cells():
        match = _DAY_AND_MONTH.match(cell)
        if not match:
            continue
        first, second = int(match[1]), int(match[3])
        if first > 12 or second > 12 or match[2] == ".":
            return second <= 12
        if first != second:
            problem = f"{quoted(cell)} could start with the day or the month. Write dates as 2026-03-14."
            doubt = doubt or file_error(table.name, problem, row)
    if doubt:
        raise doubt
    return False


@lru_cache(maxsize=2**16)
def _moment(cell: str, day_first: bool) -> datetime:
    match = _DAY_AND_MONTH.match(cell)
    if not match:
        try:
            return datetime.fromisoformat(cell)
        except ValueError:
            return parser.parse(cell, default=datetime(2000, 1, 1))
    if int(match[3 if day_first else 1]) > 12:
        raise ValueError("other rows have the day and the month the other way round")
    return parser.parse(cell, dayfirst=day_first)


def _times(cells: Cells) -> Iterator[float]:
    are_numbers = all(re.fullmatch(r"-?\d+(\.\d+)?|", cell) for *_, cell in cells())
    day_first = _is_day_first(cells)
    for table, row, cell in cells():
        try:
            if are_numbers:
                yield float(cell)
            else:
                moment = _moment(cell, day_first)
                yield moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (ValueError, OverflowError):
            problem = f"time_column holds {quoted(cell)}, which is no date like the others. Write it as 2026-03-14."
            raise file_error(table.name, problem, row) from None


def groups_of(rows: ParsedDataset, family: Prints, plan: HoldOut) -> Groups:
    """`family` is that of each row of the train split, and stands for the group of a row that names none."""
    prints = family
    if plan.group_column:
        cells = zip(_cells(rows, "group_column", plan.group_column), family, strict=True)
        prints = np.fromiter((fingerprint([cell]) if cell else own for (*_, cell), own in cells), dtype=np.uint64)
    if not plan.time_column:
        return Groups(prints)
    times = np.fromiter(_times(partial(_cells, rows, "time_column", plan.time_column)), dtype=float)
    if not plan.group_column:
        return Groups(prints, times)
    _, group = np.unique(prints, return_inverse=True)
    newest = np.full(group.max() + 1, -np.inf)
    np.maximum.at(newest, group, times)
    return Groups(prints, newest[group])


def held_out(groups: Groups, classes: list[list[int]], plan: HoldOut) -> Mask:
    """Return which rows of the train split go to validation."""
    if groups.times is not None:
        held = newest_rows(groups.times, max(1, round(plan.fraction * len(classes))))
        cause = "time_column: no rows are newer than the others"
    elif plan.group_column:
        held = _by_content(groups.prints, classes, plan)
        cause = "group_column: there is only one group"
    else:
        strata = np.array([min(own, default=0) for own in classes], dtype=np.int32)
        held = _by_order(groups.prints, strata, plan) if plan.by_order else _by_content(groups.prints, classes, plan)
        cause = f"data: {'no class has' if any(classes) else 'there are no'} two different texts"
    if not held.any():
        raise InputError(f"{cause}, so none can be held out. Add rows, or set validation_data.")
    return held
