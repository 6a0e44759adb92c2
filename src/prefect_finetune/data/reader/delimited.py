"""CSV and its relatives. CleverCSV sniffs a sample, the standard library parses, and the whole file is checked."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice, tee

from prefect_finetune.data.names import known_names
from prefect_finetune.data.reader.layout import lay_out
from prefect_finetune.data.reader.table import MAX_CELL_CHARACTERS, Row, Table, cell_too_long, file_error
from prefect_finetune.data.reader.text import Text
from prefect_finetune.errors import InputError
from prefect_finetune.spec.reading import SEPARATORS, Reading

_NO_SEPARATOR = "\x1f"
_NAMES = {character: name for name, character in SEPARATORS.items()} | {_NO_SEPARATOR: "none"}
_ESCAPED = '" with backslash escapes'


def _parse(name: str, lines: Iterator[str], separator: str, quote: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    if quote == _ESCAPED:
        lines = (re.sub(r'\\(["\\])', lambda match: '""' if match[1] == '"' else "\\", line) for line in lines)
    mark = None if quote == "none" else quote[0]
    start = 1
    reader = csv.reader(lines, delimiter=separator, quotechar=mark, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise cell_too_long(name, start) from None
        problem = "a quoted cell is not closed properly. Mend it, or set quote=none if quotes are just text."
        raise file_error(name, problem, start) from None


def _fit(separator: str, sample: str, options: Reading) -> tuple[int, float]:
    """Return the column names that a separator finds, and the share of the rows that it gives one width."""
    # Imported here, since a run whose data is cached would spend a fifth of a second on it.
    from clevercsv.cparser_util import field_size_limit, parse_string
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    field_size_limit(2**31 - 1)  # a wrong dialect may take all the sample for one cell
    dialects = [SimpleDialect(separator, quote, "") for quote in ('"', "'", "")]
    rows = list(parse_string(sample, max(dialects, key=partial(pattern_score, sample, eps=0))))
    names = [known_names(cells, options) if cells[1:] else 0 for cells in rows[:30]]
    width, count = max(Counter(map(len, rows)).items(), key=lambda item: (item[0] > 1, item[1]))
    share = count / len(rows) if width > 1 else 0
    if 2 in names:  # a text's and a label's, even below a title
        return 2, share
    first_row_fits = len(rows[0]) == width and share >= 0.5
    return (names[0] if first_row_fits else 0), share


def _separator(name: str, lines: list[str], options: Reading) -> str:
    lines = [line for line in lines if line.strip()] or ["-"]
    sample = "".join(lines).replace("\0", " ")
    fits = {each: _fit(each, sample, options) for each in "\t;|,"}
    named, share = max(fits.values())
    first = lines[0].strip().strip('"')
    lone_name = first.isalnum() and known_names([first], options)
    if not named and share < (0.9 if lone_name else 0.5):
        return _NO_SEPARATOR
    tied = [each for each, fit in fits.items() if fit[0] == named and fit[1] >= share - 0.1]
    if len(tied) > 1 and not re.search(r"(?<!\d),(?! )|,(?![\d ])", sample):
        tied = [each for each in tied if each != ","]  # prose and decimals explain every comma
    tied = [each for each in tied if re.search(f"(?m)^[\"'].*[\"'][{each}]|[{each}][\"']", sample)] or tied
    if len(tied) > 1 and "\t" not in tied:
        choices = " or ".join(f"separator={_NAMES[each]}" for each in tied)
        raise file_error(name, f"more than one character could separate its columns. Set {choices}.", 1)
    return tied[0]


class _Trial:
    """How the whole file reads with one style of quotes."""

    def __init__(self, text: Text, separator: str, quote: str) -> None:
        mark = "'" if quote == "'" else '"'
        widths = Counter[int]()
        wrapped = 0
        lines, copies = tee(text.lines())
        opening = re.compile(rf"(^|{re.escape(separator)}) *{mark}")
        self.error: InputError | None = None
        self.needed = False  # around a separator, a line break or another quote
        self.swallows = 0  # a row that runs over several lines, each of which would pass for a row
        try:
            for number, cells in _parse(text.name, lines, separator, quote):
                raw = list(islice(copies, 1 + "".join(cells).count("\n")))
                widths[len(cells)] += bool(cells)
                if mark in raw[0] and opening.search(raw[0]):
                    wrapped += 1
                    if raw[1:] and all(line.count(separator) == len(cells) - 1 > 0 for line in raw if line.strip()):
                        self.swallows = self.swallows or number
                    elif raw[1:] or any(separator in cell or (mark in cell and mark * 2 in raw[0]) for cell in cells):
                        self.needed = True
        except InputError as error:
            self.error = error
        self.misfits = widths.total() - max(widths.values(), default=0)
        self.wrapped = wrapped / (widths.total() or 1)  # the share of rows in which a cell starts with a quote
        self.is_clean = not (self.error or self.swallows)


def _quote(text: Text, separator: str) -> str:
    """Choose the standard quotes, unless the file shows that it uses others, or that its quotes are just text."""
    chosen = '"'
    trial = _Trial(text, separator, '"')
    if not trial.error and trial.needed and not trial.misfits:
        return chosen
    single = _Trial(text, separator, "'")
    is_used = single.needed or single.wrapped > 0.5 or (single.swallows and not trial.needed)
    if is_used and not single.error and (trial.error or single.misfits <= trial.misfits):
        chosen = "'"
        trial = single
    elif trial.error and _Trial(text, separator, _ESCAPED).is_clean:
        return _ESCAPED
    elif trial.error or (trial.misfits and (trial.needed or not trial.swallows)):
        bare = _Trial(text, separator, "none")
        is_quoted_throughout = bare.wrapped > 0.5 and trial.wrapped
        reads_without_quotes = not trial.needed if trial.error else not bare.misfits
        if reads_without_quotes and not is_quoted_throughout:
            return "none"
    if trial.swallows and not (trial.needed or trial.wrapped > 0.5 or trial.error):
        remedy = f"Set quote=none if quotes are just text, else quote={'single' if trial is single else 'double'}."
        raise file_error(text.name, f"a quote opens here and closes rows later. {remedy}", trial.swallows)
    return chosen


def read_delimited(text: Text, options: Reading) -> Table:
    lines = list(islice(text.lines(), 2000))
    if len(lines) > 1 and all(line.startswith("__label__") for line in lines if line.strip()) and "\t" not in lines[0]:
        raise file_error(text.name, "it is in fastText's format. Save it with a text and a label column.")
    declared = re.fullmatch(r'(?i)"?sep=(.)"?[,;\s]*', lines[0]) if lines else None
    separator = options.separator or (declared and declared[1])
    separator = separator or _separator(text.name, lines[options.skip_rows or 0 :], options)
    quote = options.quote or _quote(text, separator)
    facts = {"format": "delimited", "separator": _NAMES.get(separator, separator), "quote": quote}

    def grid() -> Iterator[Row]:
        return islice(_parse(text.name, text.lines(), separator, quote), bool(declared), None)

    return lay_out(text.name, grid, options, facts)
