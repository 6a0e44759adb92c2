"""A store in a folder, which may be shared between machines."""

import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from prefect_finetune.errors import StoreError, naming_full_disks


class FolderBackend:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.uri = str(root)

    @contextmanager
    def _explained(self, written: Path | None = None) -> Iterator[None]:
        try:
            with naming_full_disks(written or f"the store, {self.root}"):
                yield
        except OSError as error:
            raise StoreError(
                f"Cannot use the store at {self.root}: {error}. Check that it is a folder you may write to."
            ) from error

    @contextmanager
    def _replacing(self, path: str) -> Iterator[Path]:
        destination = self.root / path
        partial = destination.with_name(f".{destination.name}.{uuid.uuid4().hex}.partial")
        with self._explained():
            destination.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield partial
                # Without this, a power cut could keep a manifest and lose the files it vouches for.
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
                partial.replace(destination)
            finally:
                partial.unlink(missing_ok=True)

    def read(self, path: str) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError):
            return (self.root / path).read_bytes()
        return None

    def write(self, path: str, content: bytes) -> None:
        with self._replacing(path) as partial:
            partial.write_bytes(content)

    def upload(self, source: Path, path: str) -> None:
        with self._replacing(path) as partial:
            shutil.copyfile(source, partial)

    def download(self, path: str, destination: Path) -> None:
        if not (self.root / path).is_file():
            raise FileNotFoundError(path)
        with self._explained(destination.parent):
            shutil.copyfile(self.root / path, destination)

    def sizes(self, folder: str) -> dict[str, int]:
        sizes = {}
        with self._explained():
            for directory, _, names in os.walk(self.root / folder):
                for file in (Path(directory, name) for name in names):
                    with suppress(FileNotFoundError):  # another writer's partial file, since renamed
                        sizes[file.relative_to(self.root / folder).as_posix()] = file.stat().st_size
        return sizes

    def folders(self, folder: str, prefix: str = "") -> list[str]:
        with self._explained(), suppress(FileNotFoundError):
            entries = (self.root / folder).iterdir()
            return sorted(entry.name for entry in entries if entry.name.startswith(prefix) and entry.is_dir())
        return []

    def delete(self, path: str) -> None:
        target = self.root / path
        with self._explained(), suppress(FileNotFoundError):
            if target.is_dir():
                shutil.rmtree(target)
            else:
                target.unlink()

    @contextmanager
    def lock(self, name: str, on_wait: Callable[[], None]) -> Iterator[threading.Event]:
        with self._explained():
            (self.root / "locks").mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.root / "locks" / name)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                on_wait()
                lock.acquire(poll_interval=0.2)
        try:
            yield threading.Event()  # the system keeps a file lock for as long as its process lives
        finally:
            lock.release()
