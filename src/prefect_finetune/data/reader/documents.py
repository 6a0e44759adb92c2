"""Text and Markdown files, each of which is one document."""

from collections.abc import Iterator
from pathlib import Path

from prefect_finetune.data.reader.files import File
from prefect_finetune.data.reader.table import MAX_CELL_CHARACTERS, Row, Table, file_error
from prefect_finetune.data.reader.text import Text
from prefect_finetune.spec.reading import Reading

DOCUMENTS = "documents"
MARKDOWN = (".md", ".markdown", ".mdx")
SUFFIXES = (*MARKDOWN, ".txt", ".rst")


def _whole(text: Text) -> str:
    lines = []
    size = 0
    for line in text.lines():
        lines.append(line)
        size += len(line)
        if size > MAX_CELL_CHARACTERS:
            raise file_error(text.name, f"it is over the limit of {MAX_CELL_CHARACTERS:,} characters. Split it.")
    return "".join(lines).replace("\r\n", "\n")  # or a model would learn the line ends of the system that saved it


def read_documents(file: File, options: Reading, scratch: Path) -> Table:
    texts = [Text(each.unpacked(scratch), options.encoding) for each in file.documents or [file]]

    def rows() -> Iterator[Row]:
        return ((number, [_whole(text)]) for number, text in enumerate(texts, start=1))

    warnings = [warning for text in texts for warning in text.warnings]
    return Table(file.name, ["text"], rows, {"format": DOCUMENTS}, warnings=warnings[:3])
