"""A file's bytes, unpacked within limits."""

import lzma
import re
import tempfile
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from fsspec.compression import compr

from prefect_finetune.data.reader.table import file_error

MAX_EXPANSION = 250  # times the packed size; text packs to a third or a tenth
FREE_EXPANSION_BYTES = 256 * 2**20

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\xfd7zXZ\x00": "xz"}


def suffix_of(name: str) -> str:
    """Return a file's suffix, or that of the file inside a packed one."""
    return Path(re.sub(r"\.(gz|gzip|bz2|xz)$", "", name.lower())).suffix


@dataclass(frozen=True)
class File:
    path: Path
    name: str
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """What a dataset card calls the numbers in its columns."""
    lookups: tuple["File", ...] = ()
    """The queries and the corpus, if it is BEIR's file of judgements, which holds only their ids."""
    documents: tuple["File", ...] = ()
    """If it stands for several files, each of which is one text."""

    def require_expansion(self, unpacked: int) -> None:
        if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * self.path.stat().st_size):
            problem = f"it unpacks to more than the limit of {MAX_EXPANSION} times its size. If it is sound, "
            raise file_error(self.name, problem + "save it unpacked, as CSV or JSON Lines.")

    def head(self, size: int = 2**16) -> bytes:
        with self.path.open("rb") as stream:
            return stream.read(size)

    def unpacked(self, scratch: Path) -> "File":
        """Return itself, or a plain copy, since the readers go over a file several times."""
        head = self.head()
        compression = next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)
        if not compression:
            return self
        with self.path.open("rb") as packed, tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
            stream = compr[compression](packed, mode="rb")
            while True:
                try:
                    chunk = stream.read(2**20)
                except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                    raise file_error(self.name, f"it cannot be unpacked ({error}). Copy or pack it again.") from None
                self.require_expansion(stream.tell())
                if not copy.write(chunk):
                    return replace(self, path=Path(copy.name))
