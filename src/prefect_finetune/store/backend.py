"""What the store needs from the place that holds its bytes. Paths are relative and use `/`."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple, Protocol

from prefect_finetune.errors import StoreError


class Entry(NamedTuple):
    size: int
    modified: float
    """Seconds since 1970, by the store's clock."""


def stays_inside(path: str) -> bool:
    return not PurePosixPath(path).is_absolute() and ".." not in PurePosixPath(path).parts


def inside(path: str) -> str:
    """Paths come from stored records too, which anyone with access to the store may have written."""
    if not stays_inside(path):
        raise StoreError(f'"{path}" leads outside the store, so it was not used. Remove the record that names it.')
    return path


class HashingWriter:
    """It cannot seek, so parts that are downloaded side by side are given to it in their order."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.sha256 = hashlib.sha256()

    def write(self, part: bytes) -> int:
        self.sha256.update(part)
        return self._file.write(part)


class Backend(Protocol):
    """Every write is atomic: a reader sees the old file or the new one, never a part."""

    uri: str

    def read(self, path: str) -> bytes | None:
        """A small file's content, or None if there is no such file."""

    def write(self, path: str, content: bytes) -> None: ...

    def update(self, path: str, change: Callable[[bytes | None], bytes | None]) -> None:
        """Replace a small file by `change` of its content, unless that is None, with no other update in between.

        `change` may be called several times, and the last call counts.
        """

    def upload(self, source: Path, path: str) -> None: ...

    def move_in(self, source: Path, path: str) -> None:
        """Upload a file that its owner has no more use for. It may be gone afterwards."""
        self.upload(source, path)

    def download(self, path: str, destination: Path) -> str:
        """Return its SHA-256, worked out on the way. Raises `FileNotFoundError` if there is no such file."""

    def checksum(self, path: str) -> str:
        """A file's SHA-256, worked out without making a copy."""

    def listing(self, folder: str) -> dict[str, Entry]:
        """Every file below a folder, by its path from there."""

    def sizes(self, folder: str) -> dict[str, int]:
        return {path: entry.size for path, entry in self.listing(folder).items()}

    def unfinished(self) -> dict[str, Entry]:
        """Uploads of single files that have begun and not ended, by a name that `abandon` takes."""

    def abandon(self, upload: str) -> None: ...

    def folders(self, folder: str, prefix: str = "") -> list[str]:
        """The names of the folders directly inside one, sorted."""

    def delete(self, path: str) -> None:
        """Remove a file, or a folder with all below it, if it exists."""

    def lock(self, name: str, on_wait: Callable[[], None]) -> AbstractContextManager[threading.Event]:
        """Exclude other holders of `name`, on any machine; a holder that dies lets go.

        `on_wait` is called once if the lock is taken. The event is set if the lock is lost while held.
        """
