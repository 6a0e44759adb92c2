"""Hidden folders beside a destination, in which its files are written until they are whole."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from prefect_finetune.errors import InputError, naming_full_disks

_FILLING = ".pulling-"


def clear_leftovers(parent: Path, prefix: str) -> None:
    """Remove the folders of killed processes. A live process holds its folder's lock."""
    for folder in parent.glob(f"{prefix}{'?' * 8}/"):
        with suppress(Timeout, OSError), FileLock(folder / "lock", blocking=False):
            shutil.rmtree(folder)


@contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    clear_leftovers(parent, prefix)
    with tempfile.TemporaryDirectory(dir=parent, prefix=prefix) as folder, FileLock(Path(folder, "lock")):
        files = Path(folder, "files")
        files.mkdir()
        yield files


def require_unused(folder: Path) -> None:
    clear_leftovers(folder, _FILLING)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use, and nothing is overwritten. Give a new or empty folder.")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield a place whose files move into a new or empty folder once they are all there."""
    require_unused(folder)
    try:
        with naming_full_disks(folder), scratch_folder(folder, _FILLING) as partial:
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):  # safetensors would ignore the umask
                file.chmod(partial.stat().st_mode & 0o666)
            for entry in list(partial.iterdir()):
                entry.rename(folder / entry.name)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give another folder.") from error
