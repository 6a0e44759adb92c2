"""What a column of labels means: classes, sets of classes, or numbers."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from prefect_finetune.data.examples import as_list
from prefect_finetune.data.names import NO, SCORES, YES, is_number, plain
from prefect_finetune.data.reader.table import as_cell
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.kinds.classify import numbers
from prefect_finetune.spec.reading import Reading

MAX_CLASSES = 10_000
_MOST_UNDOUBTED_CLASSES = 20
_ROWS_OF_A_CLASS = 5
_WHOLE = re.compile(r"[+-]?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d{1,2})?")
_STRUCTURE = re.compile(r"""\{.*\}|\[\s*['"\[{(].*|\[.*[,;].*\]|(array)?\(\s*['"\[].*\)""", re.DOTALL)

Label = int | float | list[int] | None


@lru_cache(maxsize=2 * MAX_CLASSES)
def _spelling(cell: str) -> str:
    """Remove the differences that nobody sees."""
    return " ".join(unicodedata.normalize("NFKC", cell).replace("\u200b", "").split())


@lru_cache(maxsize=2 * MAX_CLASSES)
def tidy(cell: str) -> str:
    """Also write 1.0 as 1. 007 stays."""
    text = _spelling(cell)
    return str(int(float(text))) if _WHOLE.fullmatch(text) and float(text).is_integer() else text


@dataclass
class Seen:
    """A column's different cells, up to a limit, with the place where each first stands."""

    column: str
    counts: Counter[str] = field(default_factory=Counter)
    places: dict[str, str] = field(default_factory=dict)

    def add(self, cell: str, file: str, row: int) -> None:
        if cell in self.counts:
            self.counts[cell] += 1
        elif len(self.counts) <= 3 * MAX_CLASSES:
            self.counts[cell] = 1
            self.places[cell] = f"{file}, row {row:,}"

    def doubt(self, cell: str, problem: str) -> InputError:
        return InputError(f"{self.places[cell]}: {problem}")


@dataclass
class Scheme:
    parse: Callable[[str], Label]
    """None for a cell that is not one of the labels."""
    names: list[str] | None = None
    multi_label: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def variant(self) -> str:
        if self.names is None:
            return "regression"
        if self.multi_label:
            return "multilabel"
        return "binary" if len(self.names) == 2 else "multiclass"


def _as_list(cell: str) -> list[str] | None:
    """Return a list of names or numbers, and None for anything else."""
    items = as_list(cell)
    if items is None or not all(isinstance(item, str | int | float | None) for item in items):
        return None
    return [_spelling(item) if isinstance(item, str) else tidy(as_cell(item)) for item in items]


def _require_known_shapes(seen: Seen, options: Reading) -> None:
    lists = {cell: _as_list(cell) for cell in seen.counts}
    for cell in (cell for cell, items in lists.items() if items is None and _STRUCTURE.fullmatch(cell.strip())):
        problem = f'{quoted(cell)} is no label. Write a name, a number, or a list of names such as ["a", "b"].'
        raise seen.doubt(cell, problem)
    values = [numbers.parse(item, "point") for items in lists.values() for item in items or ()]
    if None not in values and not all(float(value or 0).is_integer() for value in values):
        is_vector = len({len(items) for items in lists.values() if items}) == 1 and options.kind != "multilabel"
        if is_vector or all(0 <= (value or 0) <= 1 for value in values):
            cell = next(cell for cell, items in lists.items() if "." in "".join(items or ()))
            problem = f"{quoted(cell)} looks like soft labels or several targets, which cannot be learned. "
            raise seen.doubt(cell, problem + "Give each row its most likely class, or one number.")


def marks_no_label(seen: Seen) -> set[str]:
    """Return the spellings of -1, if the classes beside it have names."""
    marks = {cell for cell in seen.counts if tidy(cell) == "-1"}
    others = seen.counts.keys() - marks
    return marks if others and not any(is_number(tidy(cell)) for cell in others) else set()


def with_class_names(cell: str, names: list[str]) -> str:
    """A label whose source names its numbers, with the names in their place. There, -1 means no label."""

    def name(number: str) -> str:
        return names[int(number)] if number.isdecimal() and int(number) < len(names) else number

    items = _as_list(cell)
    if items is not None:
        return json.dumps(list(map(name, items)))
    return "" if tidy(cell) == "-1" else name(tidy(cell))


def _label_separator(seen: Seen, options: Reading) -> str | None:
    """A character that joins labels which also occur apart, unlike the comma in "Health, Beauty"."""
    cells = {tidy(cell).casefold() for cell in seen.counts}
    for separator in "|;,":
        sets = [[part.strip() for part in cell.split(separator)] for cell in cells]
        joined = {part for parts in sets if len(parts) > 1 for part in parts}
        uses = Counter(part for parts in sets for part in set(parts))
        shared = sum(uses[part] > 1 for part in joined) > len(joined) / 2 and len(set(map(len, sets))) > 1
        if joined and (shared or options.kind == "multilabel"):
            return separator
    return None


def _is_regression(seen: Seen, options: Reading) -> bool:
    cells = {cell: count for cell, count in seen.counts.items() if not numbers.is_missing(cell)}
    mark = options.decimal or numbers.decimal_mark(map(tidy, cells))[0]
    values = {}
    for cell in cells:
        value = numbers.parse(tidy(cell), mark)
        if value is None:
            value = numbers.parse(tidy(cell), "comma") or None
        if value is not None:
            values[cell] = value
    if sum(cells[cell] for cell in values) <= 0.6 * sum(cells.values()) or any(re.match(r"0\d", c) for c in values):
        return False
    others = [cell for cell in cells if cell not in values]
    distinct = set(values.values())
    commas = [cell for cell in values if "," in cell]
    is_score = plain(seen.column) in SCORES or bool(options.decimal)
    if commas and not is_score and _label_separator(seen, options) == ",":
        if any(cell.count(",") > 1 for cell in others) or plain(seen.column) in ("labels", "tags"):
            return False
        if all(part in cells for cell in commas for part in cell.split(",")):
            problem = f"{quoted(commas[0])} could be a number or two labels. Set kind=regression or kind=multilabel."
            raise seen.doubt(commas[0], problem)
    if all(map(float.is_integer, distinct)) and not commas:
        if len(distinct) <= _MOST_UNDOUBTED_CLASSES:
            return False
        if not is_score:
            if plain(seen.column).startswith(("label", "class", "intent", "categ")) and 3 * len(distinct) <= sum(
                cells.values()
            ):
                return False
            problem = (
                f"the labels are {len(distinct):,} different whole numbers. Set kind=classification or kind=regression."
            )
            raise seen.doubt(next(iter(values)), problem)
    if others:
        problem = f"{quoted(others[0])} is not a number, and most labels are. Set kind=regression to skip such rows."
        raise seen.doubt(others[0], problem)
    return True


def _regression(seen: Seen, options: Reading) -> Scheme:
    cells = {unicodedata.normalize("NFKC", cell): cell for cell in seen.counts}
    mark, doubtful = (options.decimal, None) if options.decimal else numbers.decimal_mark(cells)
    if doubtful:
        raise seen.doubt(
            cells[doubtful], f"{quoted(doubtful)} can be read in two ways. Set decimal=point or decimal=comma."
        )
    if options.kind is None:
        _require_no_codes(seen, mark)
    return Scheme(lambda cell: numbers.parse(unicodedata.normalize("NFKC", cell), mark))


def _require_no_codes(seen: Seen, mark: Literal["point", "comma"]) -> None:
    """Ask about decimals that may number sections or diagnoses: they recur as classes do, and are no scale."""
    cells = [cell for cell in seen.counts if re.fullmatch(r"\s*\d+\.\d+\s*", cell)]
    values = sorted({value for cell in seen.counts if (value := numbers.parse(cell, mark)) is not None})
    if not cells or plain(seen.column) in SCORES or all((4 * value).is_integer() for value in values):
        return
    are_few = len(values) <= _MOST_UNDOUBTED_CLASSES
    recur = len(values) <= seen.counts.total() / _ROWS_OF_A_CLASS
    are_uneven = len({round(high - low, 9) for low, high in pairwise(values)}) > 1
    are_respelled = len({cell.strip() for cell in cells}) > len({float(cell) for cell in cells})  # as 1.1 and 1.10
    if (are_few and recur and are_uneven) or (are_respelled and (are_few or recur)):
        problem = f"{quoted(cells[0])} could be a number or a code. Set kind=regression or kind=classification."
        raise seen.doubt(cells[0], problem)


def _naming(cells: Iterable[str]) -> Callable[[str], str]:
    """Among whole numbers, 1.0 is surely 1. Beside 401.9 or V58, 250 and 250.0 may be different codes."""
    has_codes = any(re.search(r"\d", name) and not name.lstrip("+-").isdecimal() for name in map(tidy, cells))
    return _spelling if has_codes else tidy


def _classes(
    spellings: Counter[str], column: str, given: list[str] | None
) -> tuple[list[str], Callable[[str], int | None], list[str]]:
    """The class names, what gives a cell's index among them, and warnings."""
    name_of = _naming([*spellings, *(given or ())])

    def fold(cell: str) -> str:
        return name_of(cell).casefold()

    def finder(keys: Iterable[str]) -> Callable[[str], int | None]:
        index = {key: number for number, key in enumerate(keys)}
        return lambda cell: index.get(fold(cell))

    known = set(map(fold, given or ()))
    if given and set(map(fold, spellings)) <= known:
        if len(known) < len(given):
            raise InputError(f"data: the class names of {quoted(column)} differ only in case or spaces. Rename them.")
        return given, finder(map(fold, given)), []
    groups = defaultdict(list)
    for spelling, _ in sorted(spellings.items(), key=lambda item: (-item[1], item[0])):
        groups[fold(spelling)].append(spelling)
    if len(groups) > MAX_CLASSES or (len(groups) > 50 and len(groups) > spellings.total() / 2):
        limit = f"more than the limit of {MAX_CLASSES:,}" if len(groups) > MAX_CLASSES else f"{len(groups):,}"
        raise InputError(
            f"label_column: {quoted(column)} has {limit} classes, so it looks like text or ids. Choose another."
        )
    numeric = all(_WHOLE.fullmatch(key) for key in groups)
    keys = sorted(sorted(groups), key=float) if numeric else sorted(groups)
    warnings = [
        f"The labels {listed(group)} differ only in case or spaces, and are merged."
        for key, group in groups.items()
        if not _WHOLE.fullmatch(key) and len(group) > 1
    ]
    if "-1" in groups and "0" in groups and "2" in groups and "-2" not in groups:
        warnings.append("The label -1 is taken for a class. If it means that a row has none, leave those cells empty.")
    alike = defaultdict(list)
    if not numeric:
        for key in keys:
            alike[key if _WHOLE.fullmatch(key) else plain(key) or key].append(groups[key][0])
    warnings += [
        f"The labels {listed(group)} look alike, and are kept apart." for group in alike.values() if len(group) > 1
    ]
    return [name_of(groups[key][0]) for key in keys], finder(keys), warnings[:20]


def _multi_label(seen: Seen, separator: str | None, cells: Iterable[str], given: list[str] | None) -> Scheme:
    lists = [_as_list(cell) for cell in seen.counts]
    sizes = {len(items or ()) for items in lists}
    flags = {item.casefold() for items in lists for item in items or ("",)}
    is_vector = flags <= YES | NO and len(sizes) == 1 and min(sizes) > 1
    if not is_vector and flags <= {"true", "false"} and max(sizes) > 1:
        problem = "its lists of true and false differ in length. Give each row a flag for every label."
        raise seen.doubt(next(iter(seen.counts)), problem)

    @lru_cache(maxsize=MAX_CLASSES)
    def parts(cell: str) -> list[str]:
        items = _as_list(cell)
        if items is None:
            items = [part.strip() for part in cell.split(separator)] if separator else [cell]
        return (
            [str(i) for i, item in enumerate(items) if item.casefold() in YES]
            if is_vector
            else list(filter(None, items))
        )

    names, find, warnings = _classes(Counter(part for cell in cells for part in parts(cell)), seen.column, given)

    def parse(cell: str) -> Label:
        found = list(map(find, parts(cell)))
        return None if None in found else sorted({number or 0 for number in found})

    return Scheme(parse, names, True, warnings)


def infer_scheme(seen: Seen, options: Reading, cells: Iterable[str], given: list[str] | None) -> Scheme:
    """`cells` goes over the whole column, and `given` is the source's own list of classes."""
    variant = options.kind or ("multilabel" if options.label_separator else None)
    _require_known_shapes(seen, options)
    if variant is None and any(_as_list(cell) is not None for cell in seen.counts):
        variant = "multilabel"
    if variant == "regression" or (variant is None and not given and _is_regression(seen, options)):
        return _regression(seen, options)
    separator = options.label_separator or (
        None if variant == "classification" or given else _label_separator(seen, options)
    )
    if variant == "multilabel" or separator:
        return _multi_label(seen, separator, cells, given)
    names, find, warnings = _classes(seen.counts, seen.column, given)
    return Scheme(find, names, warnings=warnings)


def official_scheme(labels: list[str] | None) -> Scheme:
    """A GLUE task's labels, by name or by their official number."""
    if labels is None:
        return Scheme(lambda cell: numbers.parse(cell, "point"))
    index = {key: number for number, name in enumerate(labels) for key in (name, str(number))}
    return Scheme(lambda cell: index.get(tidy(cell).casefold()), labels)
