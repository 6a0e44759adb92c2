"""CSV and its relatives. CleverCSV finds the separator, and the standard library parses."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from prefect_finetune.data.names import known_names
from prefect_finetune.data.reader.layout import lay_out
from prefect_finetune.data.reader.table import MAX_CELL_CHARACTERS, Row, Table, cell_too_long, file_error
from prefect_finetune.data.reader.text import Text
from prefect_finetune.spec.reading import SEPARATORS, Reading

_NO_SEPARATOR = "\x1f"
_NAMES = {character: name for name, character in SEPARATORS.items()} | {_NO_SEPARATOR: "none"}
_ESCAPED = '" with backslash escapes'
_HEAD_LINES = 1000
_HEAD_CHARACTERS = 2**24
"""A file's first quote may come late."""


def _head_of(text: Text) -> list[str]:
    lines = []
    size = 0
    for line in text.lines():
        lines.append(line)
        size += len(line)
        if size > _HEAD_CHARACTERS:
            break
    return lines


def _separator(name: str, lines: list[str]) -> str:
    # Imported here, since a run whose data is cached would spend a fifth of a second on it.
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.cparser_util import field_size_limit
    from clevercsv.dialect import SimpleDialect

    field_size_limit(2**31 - 1)  # a wrong dialect may take all the lines for one cell
    head = "".join(lines)
    # Prose and decimals have commas too, so a comma comes last among equals, and after a tab on every line.
    separators = "\t" if all("\t" in line for line in lines) else "\t;|,"
    dialects = [SimpleDialect(separator, quote, "") for separator in separators for quote in ('"', "'", "")]
    scores = ConsistencyDetector().compute_consistency_scores(head.replace("\0", " "), dialects)
    best = max(score.Q or 0 for score in scores.values())
    tied = list(dict.fromkeys(str(each.delimiter) for each in dialects if best == scores[each].Q))
    if tied[:2] == [";", "|"] and ";" in head:
        problem = "more than one character could separate its columns. Set separator=semicolon or separator=pipe."
        raise file_error(name, problem, 1)
    return tied[0]


def _quote(head: str, separator: str) -> str:
    """Return the standard quotes, unless cells are wrapped in others, or most quotes that open a cell wrap none."""
    edge = rf"{re.escape(separator)}\r\n"
    wrapped = r"""(?P<double>"(?:[^"]|"")*+")|(?P<escaped>"(?:[^"\\]|\\.)*+")|(?P<single>'(?:[^']|'')*+')"""
    cells = list(re.finditer(rf'(?<![^{edge}]) *+(?:(?:{wrapped})(?![^{edge}])|(?P<loose>"))', head))
    counts = Counter(cell.lastgroup for cell in cells)
    needs_single = any(re.search(f"[{edge}']", cell["single"][1:-1]) for cell in cells if cell["single"])
    if counts["single"] > counts["double"] and (needs_single or 2 * counts["single"] > len(head.splitlines())):
        return "'"
    if counts["loose"] > counts["double"] + counts["escaped"]:
        return "none"
    return _ESCAPED if counts["escaped"] else '"'


def _parse(name: str, lines: Iterator[str], separator: str, quote: str, is_padded: bool) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    if quote == _ESCAPED:
        lines = (re.sub(r'\\(["\\])', lambda match: '""' if match[1] == '"' else "\\", line) for line in lines)
    mark = None if quote == "none" else quote[0]
    start = 1
    reader = csv.reader(lines, delimiter=separator, quotechar=mark, skipinitialspace=is_padded, strict=True)
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise cell_too_long(name, start) from None
        problem = "a quoted cell is not closed properly. Mend it, or set quote=none if quotes are just text."
        raise file_error(name, problem, start) from None


def _has_columns(rows: list[list[str]], options: Reading) -> bool:
    """A single column of prose has commas too, but neither in a header nor equally many in its rows."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    share = max(widths.values(), default=0) / len(rows)
    if any(cells[1:] and known_names(cells, options) == 2 for cells in rows[:30]):
        return True
    is_lone_name = len(rows[0]) == 1 and rows[0][0].strip().isalnum() and known_names(rows[0], options)
    return share >= (0.9 if is_lone_name else 0.5)


def _is_padded(rows: list[list[str]]) -> bool:
    """Spaces that start a cell are part of its text, unless they stand before a quote, or in most rows."""
    if any(re.fullmatch(' +".*', cell) for cells in rows for cell in cells[1:]):
        return True
    padded = [cells for cells in rows if cells[1:] and cells[1].startswith(" ") and cells[-1].startswith(" ")]
    return 2 * len(padded) > len(rows)


def _require_no_swallowed_rows(name: str, rows: Iterator[Row], separator: str, quote: str) -> None:
    """Refuse a file whose only quotes that matter are around lines that would each pass for a row."""
    swallowing = []
    count = 0
    for number, cells in rows:
        count += 1
        joined = separator.join(cells)
        lines = list(filter(str.strip, re.split("[\r\n]", joined)))
        if lines[1:] and all(line.count(separator) == len(cells) - 1 > 0 for line in lines):
            swallowing.append(number)
        elif lines[1:] or joined.count(separator) >= len(cells) > 0:
            return
    if 0 < len(swallowing) <= count / 2:
        style = "single" if quote == "'" else "double"
        remedy = f"Set quote=none if quotes are just text, else quote={style}."
        raise file_error(name, f"a quote opens here and closes rows later. {remedy}", swallowing[0])


def read_delimited(text: Text, options: Reading) -> Table:
    lines = _head_of(text)
    if len(lines) > 1 and all(line.startswith("__label__") for line in lines if line.strip()) and "\t" not in lines[0]:
        raise file_error(text.name, "it is in fastText's format. Save it with a text and a label column.")
    declared = re.fullmatch(r'(?i)"?sep=(.)"?[,;\s]*', lines[0]) if lines else None
    lines = [line for line in lines[max(bool(declared), options.skip_rows or 0) :] if line.strip()] or ["-"]
    head = "".join(lines)
    lines = lines[:_HEAD_LINES]
    given = options.separator or (declared[1] if declared else None)
    separator = given or _separator(text.name, lines)
    quote = options.quote or _quote(head, separator)
    csv.field_size_limit(2**31 - 1)
    rows = list(csv.reader(lines, delimiter=separator, quotechar=None if quote == "none" else quote[0]))
    if not (given or _has_columns(rows, options)):
        separator = _NO_SEPARATOR
        quote = options.quote or _quote(head, separator)
    is_padded = separator == " " or _is_padded(rows)

    def grid() -> Iterator[Row]:
        return islice(_parse(text.name, text.lines(), separator, quote, is_padded), bool(declared), None)

    if not options.quote and quote != "none" and quote[0] * 2 not in head:  # only a CSV writer doubles them
        _require_no_swallowed_rows(text.name, grid(), separator, quote)
    facts = {"format": "delimited", "separator": _NAMES.get(separator, separator), "quote": quote}
    return lay_out(text.name, grid, options, facts)
