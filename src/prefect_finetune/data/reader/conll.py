"""CoNLL: a token on each line, with tabs or spaces between its columns, and no quotes. Blank lines end sentences."""

import re
from collections.abc import Iterator
from itertools import islice
from statistics import mode

from prefect_finetune.data.names import TAG, TAG_NAMES, TOKEN_NAMES, plain
from prefect_finetune.data.reader.table import Row, Table, empty, file_error
from prefect_finetune.data.reader.text import Text
from prefect_finetune.errors import InputError
from prefect_finetune.spec.reading import Reading

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_SAMPLE_LINES = 2000
_COMMENTS = ("# ", "#\t")
_NO_TOKEN = re.compile(r"-DOCSTART-|# (?=.*=)[^\t]*$|\d+[-.]\d+(\t[^\t]*){9}$")
"""A document's start, a comment, or a range of words in CoNLL-U."""


def is_conll(text: Text) -> bool:
    """Whether nearly every line is a few words, among them a tag."""
    lines = (line.strip() for line in islice(text.lines(2**30), _SAMPLE_LINES))
    rows = [
        line.split(maxsplit=10) for line in lines if line and not (line.startswith(_COMMENTS) or _NO_TOKEN.match(line))
    ]
    if 2 * sum(len(cells[0]) > 1 and cells[0].endswith((",", ";")) for cells in rows) > len(rows):
        return False  # CSV, with a space after each separator
    width = mode(map(len, rows or [[]]))
    tags = [set(filter(TAG.fullmatch, cells)) for cells in rows if len(cells) == width > 1]
    tags = list(filter(None, tags))
    return len(tags) > 0.8 * len(rows) and any(each & {"O", "o"} for each in tags) and len(set().union(*tags)) > 1


def read_conll(text: Text, options: Reading) -> Table:
    def lines() -> Iterator[tuple[int, str]]:
        every = islice(enumerate((line.rstrip(" \t\r\n") for line in text.lines()), 1), options.skip_rows or 0, None)
        return ((number, line) for number, line in every if line and not _NO_TOKEN.match(line.lstrip()))

    sample = list(islice(lines(), _SAMPLE_LINES))
    if not sample:
        raise empty(text.name)
    has_tabs = 2 * sum("\t" in line for _, line in sample) > len(sample)
    between = re.compile(r" *\t *" if has_tabs else r"[ \t]+")

    def split(line: str) -> list[str]:
        return between.split(line.lstrip(" \t"))

    width = mode(len(split(line)) for _, line in sample)
    if options.header is None:
        headers = [(number, line) for number, line in sample[:5] if _is_header(split(line), width)]
    else:
        headers = sample[:1] if options.header else []
    top, header = headers[0] if headers else (0, "")

    has_tags = 2 * sum(any(map(TAG.fullmatch, split(line))) for _, line in sample) > len(sample)
    faults = dict[int, InputError]()

    def rows() -> Iterator[Row]:
        last = -1
        for number, line in (each for each in lines() if each[0] > top):
            cells = split(line)
            if len(cells) == width - 1 and line[0] in " \t":
                cells.insert(0, "")  # its token is a space
            starts_a_sentence = number > last + 1
            lacks_its_tag = has_tags and not any(map(TAG.fullmatch, cells))
            if len(cells) != width and line.startswith(_COMMENTS):
                continue
            if line.startswith("#") and starts_a_sentence and lacks_its_tag:  # a comment too
                continue
            last = number
            if len(cells) == width:
                yield number, cells
            else:
                remedy = "Mend it, or set skip_rows." if number == sample[0][0] else "Mend it."
                problem = f"it has {len(cells)} columns and the other lines have {width}. {remedy}"
                faults[number] = file_error(text.name, problem, number)

    facts = {"format": "CoNLL", "separator": "tab" if has_tabs else "space"}
    columns = split(header) if header else [str(number + 1) for number in range(width)]
    return Table(text.name, columns, rows, facts, has_header=bool(header), faults=faults)


def _is_header(cells: list[str], width: int) -> bool:
    names = set(map(plain, cells))
    return len(cells) == width and not names.isdisjoint(TOKEN_NAMES) and not names.isdisjoint(TAG_NAMES)
