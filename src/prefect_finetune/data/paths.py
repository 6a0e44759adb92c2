"""Telling a path from a Hub id."""

from pathlib import Path

from prefect_finetune.errors import InputError


def local_path(parameter: str, name: str, base_folder: Path, suffixes: tuple[str, ...] = ()) -> Path | None:
    """The file or folder that `name` stands for, or None if it may be a Hub id. `suffixes` mark file names."""
    if "://" in name:
        raise InputError(f'{parameter}: "{name}" is a URL that cannot be read. Download it, and give its path.')
    path = (base_folder / Path(name).expanduser()).resolve()
    if path.exists():
        return path
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or set(Path(name.lower()).suffixes) & set(suffixes):
        raise InputError(f"{parameter}: there is no file or folder at {path}. Check the path.")
    return None


def refuse_revision(parameter: str, revision: str | None, name: str) -> None:
    if revision is not None:
        raise InputError(f'{parameter}: "{name}" is not on the Hub, so it has no revisions. Leave it out.')
