"""A store in a folder, which may be shared between machines."""

import os
import re
import shutil
import stat
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from prefect_finetune.errors import StoreError, naming_full_disks
from prefect_finetune.keys import digest, file_digest
from prefect_finetune.store.backend import Backend, Entry, HashingWriter, inside

_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial$")


def _has_attributes(file: Path) -> bool:
    """Whether the file has extended attributes, or they cannot be listed."""
    with suppress(OSError, AttributeError):
        return bool(os.listxattr(file))
    return True


def _is_for_a_group(folder: Path) -> bool:
    """Whether it passes its group on, has an access list, or has been given to another group than the user's own."""
    status = folder.stat()
    if status.st_mode & stat.S_ISGID or (status.st_gid != os.getgid() and status.st_mode & stat.S_IWGRP):
        return True
    with suppress(OSError, AttributeError):
        return any("posix_acl" in name for name in os.listxattr(folder))
    return False


def _unless_absent(error: OSError) -> None:
    """A folder that cannot be listed must not pass for an empty one."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


class FolderBackend(Backend):
    def __init__(self, root: Path) -> None:
        self.root = root
        self.uri = str(root)

    def _make_folder(self, folder: Path) -> None:
        """A new store is for its owner alone, unless its folder is set up for a group."""
        if folder.is_dir():
            return
        self.root.mkdir(parents=True, exist_ok=True)
        if not any(self.root.iterdir()) and self.root.stat().st_uid == os.getuid() and not _is_for_a_group(self.root):
            with suppress(PermissionError):  # some mounts have no modes
                self.root.chmod(0o700)
        folder.mkdir(parents=True, exist_ok=True)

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
        destination = self.root / inside(path)
        partial = destination.with_name(f".{destination.name}.{uuid.uuid4().hex}.partial")
        with self._explained():
            self._make_folder(destination.parent)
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
            return (self.root / inside(path)).read_bytes()
        return None

    def write(self, path: str, content: bytes) -> None:
        with self._replacing(path) as partial:
            partial.write_bytes(content)

    def update(self, path: str, change: Callable[[bytes | None], bytes | None]) -> None:
        with self.lock(f"update-{digest(path)[:2]}", lambda: None):  # a few locks serve any number of files
            content = change(self.read(path))
            if content is not None:
                self.write(path, content)

    def upload(self, source: Path, path: str) -> None:
        with self._replacing(path) as partial:
            shutil.copyfile(source, partial)

    def move_in(self, source: Path, path: str) -> None:
        with self._replacing(path) as partial:
            partial.touch()
            # A moved file keeps its group and gets no access list, and a team's store may depend on either.
            made = partial.stat()
            if made.st_gid == source.stat().st_gid and not _has_attributes(partial):
                source.chmod(made.st_mode)
                shutil.move(source, partial, shutil.copyfile)
            else:
                shutil.copyfile(source, partial)

    def download(self, path: str, destination: Path) -> str:
        if not (self.root / inside(path)).is_file():
            raise FileNotFoundError(path)
        with (
            self._explained(destination.parent),
            (self.root / path).open("rb") as source,
            destination.open("wb") as file,
        ):
            writer = HashingWriter(file)
            shutil.copyfileobj(source, writer, 2**20)
        return writer.sha256.hexdigest()

    def checksum(self, path: str) -> str:
        with self._explained():
            return file_digest(self.root / inside(path))

    def listing(self, folder: str) -> dict[str, Entry]:
        entries = {}
        top = self.root / inside(folder)
        with self._explained():
            for directory, _, names in os.walk(top, onerror=_unless_absent):
                below = f"{directory}/".removeprefix(f"{top}/")
                for name in names:
                    with suppress(FileNotFoundError):  # another writer's partial file, since renamed
                        status = os.stat(f"{directory}/{name}")  # noqa: PTH116  # a Path for each would triple the time
                        entries[below + name] = Entry(status.st_size, status.st_mtime)
        return entries

    def unfinished(self) -> dict[str, Entry]:
        folders = [name for name in self.folders("") if os.access(self.root / name, os.R_OK)]  # not lost+found
        files = {f"{name}/{path}": entry for name in folders for path, entry in self.listing(name).items()}
        return {path: entry for path, entry in files.items() if _PARTIAL.search(path)}

    def abandon(self, upload: str) -> None:
        self.delete(upload)

    def folders(self, folder: str, prefix: str = "") -> list[str]:
        with self._explained(), suppress(FileNotFoundError):
            entries = (self.root / folder).iterdir()
            return sorted(entry.name for entry in entries if entry.name.startswith(prefix) and entry.is_dir())
        return []

    def delete(self, path: str) -> None:
        target = self.root / inside(path)
        with self._explained(), suppress(FileNotFoundError, NotADirectoryError):
            if target.is_dir():
                shutil.rmtree(target)
            else:
                target.unlink()

    @contextmanager
    def lock(self, name: str, on_wait: Callable[[], None]) -> Iterator[threading.Event]:
        with self._explained():
            self._make_folder(self.root / "locks")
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
