"""A text file's lines."""

import re
from collections.abc import Iterator

import chardet

from prefect_finetune.data.reader.files import File
from prefect_finetune.data.reader.table import MAX_CELL_CHARACTERS, cell_too_long, file_error
from prefect_finetune.formatting import quoted

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
"""One-byte encodings cannot be told apart safely, so the user names any other."""
_DETECTED_BYTES = 2**24
_REMEDY = "Set encoding, or save it as UTF-8."


def _encoding_of(data: bytes) -> str | None:
    return chardet.detect(data, max_bytes=_DETECTED_BYTES, include_encodings=_ENCODINGS, compat_names=False)["encoding"]


class Text:
    def __init__(self, file: File, encoding: str | None) -> None:
        self.file = file
        self.name = file.name
        found = encoding or _encoding_of(file.head(_DETECTED_BYTES))
        self.encoding = found if found and found != "ascii" else "utf-8"
        self._fault = f"it is not valid {self.encoding}" if found else "it is a binary file, not a table"
        self.warnings = self._show_an_accent() if found == "cp1252" and not encoding else []

    def _show_an_accent(self) -> list[str]:
        """Nearly any bytes decode as Windows-1252, so only a person can tell whether that was right."""
        for row, line in enumerate(self.lines(2**30), 1):
            if not line.isascii():
                word = quoted(next(word for word in re.split("[ \t\r\n,;|]", line) if not word.isascii()))
                return [f"{self.name} was read as Windows-1252: row {row:,} has {word}. If not, set encoding."]
        return []

    def lines(self, limit: int = 2 * MAX_CELL_CHARACTERS) -> Iterator[str]:
        """Each keeps the end that it has in the file."""
        try:
            with self.file.path.open(encoding=self.encoding, newline="") as stream:
                for number, line in enumerate(iter(lambda: stream.readline(limit + 1), ""), 1):
                    if len(line) > limit:
                        raise cell_too_long(self.name, number)
                    yield line.removeprefix("\ufeff")  # files that were joined have a mark at each join
        except UnicodeError:
            with self.file.path.open(encoding=self.encoding, errors="replace") as stream:
                row = next((number for number, line in enumerate(stream, 1) if "\ufffd" in line), None)
            raise file_error(self.name, f"{self._fault}. {_REMEDY}", row) from None
