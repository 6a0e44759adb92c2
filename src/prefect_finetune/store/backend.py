"""What the store needs from the place that holds its bytes. Paths are relative and use `/`."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol


class Backend(Protocol):
    """Every write is atomic: a reader sees the old file or the new one, never a part."""

    uri: str

    def read(self, path: str) -> bytes | None:
        """A small file's content, or None if there is no such file."""

    def write(self, path: str, content: bytes) -> None: ...

    def upload(self, source: Path, path: str) -> None: ...

    def download(self, path: str, destination: Path) -> None:
        """Raises `FileNotFoundError` if there is no such file."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of every file below a folder, by its path from there."""

    def folders(self, folder: str, prefix: str = "") -> list[str]:
        """The names of the folders directly inside one, sorted."""

    def delete(self, path: str) -> None:
        """Remove a file, or a folder with all below it, if it exists."""

    def lock(self, name: str, on_wait: Callable[[], None]) -> AbstractContextManager[threading.Event]:
        """Exclude other holders of `name`, on any machine; a holder that dies lets go.

        `on_wait` is called once if the lock is taken. The event is set if the lock is lost while held.
        """
