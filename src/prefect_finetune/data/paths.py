"""Telling a folder from a Hub id."""

from pathlib import Path

from prefect_finetune.errors import InputError


def local_folder(parameter: str, name: str, base_folder: Path) -> Path | None:
    """The folder that `name` stands for, or None if it may be a Hub id."""
    if "://" in name:
        raise InputError(f'{parameter}: "{name}" is a URL. Give a Hub id, a folder, or @ and a stored id.')
    path = (base_folder / Path(name).expanduser()).resolve()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{parameter}: {path} is a file. Give the folder that holds it.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"{parameter}: there is no folder at {path}. Check the path.")
    return None


def refuse_revision(parameter: str, revision: str | None, name: str) -> None:
    if revision is not None:
        raise InputError(f'{parameter}: "{name}" is not on the Hub, so it has no revisions. Leave it out.')
