"""A text file's lines."""

import re
from collections.abc import Iterator
from itertools import islice

import chardet

from prefect_finetune.data.reader.files import File
from prefect_finetune.data.reader.table import MAX_CELL_CHARACTERS, cell_too_long, file_error
from prefect_finetune.formatting import quoted

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
"""One-byte encodings cannot be told apart safely, so the user names any other."""
# How those look in Windows-1252: whole words of accents, symbols inside words, and the pairs of UTF-8.
_GARBLED = re.compile(r"(^|[\s,;])[^\0-~]{3}|[a-z][\xa1-\xac\xb3\xb9-\xde\u0152\u0178][a-z]|\xc3[\xa0-\xbf]|\xe2\u20ac")
_REMEDY = "Set encoding, or save it as UTF-8."


def _detected_encoding(file: File) -> str | None:
    with file.path.open("rb") as stream:  # a long file's first accent may come late
        chunks = iter(lambda: stream.read(2**16), b"")
        sample = next((chunk for chunk in chunks if not chunk.isascii()), file.head())
    return chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]


class Text:
    def __init__(self, file: File, encoding: str | None) -> None:
        self.file = file
        self.name = file.name
        found = encoding or _detected_encoding(file)
        self.encoding = found if found and found != "ascii" else "utf-8"
        self._fault = f"it is not valid {self.encoding}" if found else "it is a binary file, not a table"
        self.warnings = self._check_windows_1252() if found == "cp1252" and not encoding else []

    def _check_windows_1252(self) -> list[str]:
        """Any bytes decode as that, so refuse a file that looks garbled, and show a word of one that does not."""
        numbered = enumerate(self.lines(2**30), 1)
        accented = list(islice(((row, line) for row, line in numbered if not line.isascii()), 1000))
        if not accented:
            return []
        garbled = [row for row, line in accented if _GARBLED.search(line)]
        if len(garbled) > len(accented) / 4:
            raise file_error(self.name, f"it is neither all UTF-8 nor all Windows-1252. {_REMEDY}", garbled[0])
        row, line = accented[0]
        word = quoted(next(word for word in re.split("[ \t\n,;|]", line) if not word.isascii()))
        return [f"{self.name} was read as Windows-1252: row {row:,} has {word}. If not, set encoding."]

    def lines(self, limit: int = 2 * MAX_CELL_CHARACTERS) -> Iterator[str]:
        try:
            with self.file.path.open(encoding=self.encoding) as stream:
                for number, line in enumerate(iter(lambda: stream.readline(limit + 1), ""), 1):
                    if len(line) > limit:
                        raise cell_too_long(self.name, number)
                    yield line.removeprefix("\ufeff")  # files that were joined have a mark at each join
        except UnicodeError:
            with self.file.path.open(encoding=self.encoding, errors="replace") as stream:
                row = next((number for number, line in enumerate(stream, 1) if "\ufffd" in line), None)
            raise file_error(self.name, f"{self._fault}. {_REMEDY}", row) from None
