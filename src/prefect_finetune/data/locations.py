"""Where a dataset is: in a file or a folder, on the Hub, or elsewhere."""

import tempfile
from pathlib import Path

from prefect_finetune.data import cards, remote
from prefect_finetune.data.hub import Repo, local_path, refuse_revision
from prefect_finetune.data.pinning import (
    SPLITS,
    SUFFIXES,
    Access,
    Files,
    Located,
    documents_among,
    left_unread,
    local_files,
    sort_into_splits,
)
from prefect_finetune.data.reader.beir import lookups_among
from prefect_finetune.data.reader.files import File
from prefect_finetune.errors import InputError
from prefect_finetune.spec.reading import DataSource


def _folder(folder: Path, subset: str | None, required: bool, wants_texts: bool) -> Located:
    if cards.has_configs(folder):
        with tempfile.TemporaryDirectory() as scratch:
            found = cards.folder_files(folder, subset, Path(scratch))
        return local_files(str(folder), _with_usual_names(found), folder / "README.md")
    if subset and (folder / subset).is_dir():
        return _folder(folder / subset, subset, False, wants_texts)
    if subset and required:
        raise InputError(f'subset: {folder} has no subfolder "{subset}". Leave subset out.')
    everything = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    if texts := documents_among(everything, wants_texts):
        files = {
            split: tuple(File(folder / name, str(folder / name)) for name in group) for split, group in texts.items()
        }
        whole = {split: [File(folder, str(folder), documents=group)] for split, group in files.items()}
        return local_files(str(folder), Files(whole, left_unread(str(folder), everything, texts)))
    present = [name for name in everything if name.count("/") <= 1]
    names, notes = sort_into_splits(str(folder), present)
    lookups = tuple(File(folder / name, str(folder / name)) for name in lookups_among(present))
    splits = {
        split: [File(folder / name, str(folder / name), lookups=lookups) for name in group]
        for split, group in names.items()
    }
    return local_files(str(folder), Files(splits, notes=notes))


def _with_usual_names(splits: dict[str, list[File]]) -> Files:
    renamed = {SPLITS.get(split, split): files for split, files in splits.items()}
    return Files(renamed if len(renamed) == len(splits) else splits)  # "dev" beside "validation" stays


def _hub(name: str, revision: str | None, subset: str | None, token: str | None) -> Located:
    repo = Repo("dataset", name, token)
    commit = repo.pin(revision)

    def fetch(scratch: Path) -> Files:
        return _with_usual_names(cards.hub_files(repo, commit, subset, scratch))

    return Located(f"{name} at commit {commit[:12]}", commit, fetch)


def locate(
    parameter: str, source: DataSource, access: Access, task: str | None = None, keep_order: bool = False
) -> Located:
    """A GLUE `task` is a subset that a folder need not have."""
    name = source.data
    subset = source.subset
    scheme = name.partition("://")[0] if "://" in name else ""
    if source.query and scheme != "sql":
        raise InputError("query: it needs data=sql:// and the name of a SQLAlchemy Connector block. Or leave it out.")
    if scheme not in ("", "s3", "gs", "az", "http", "https", "sql") or (scheme == "sql" and parameter != "data"):
        raise InputError(f"{parameter}: {scheme}:// cannot be read here. Give a path, or an s3, gs, az or https URI.")
    path = None if scheme else local_path(parameter, name, access.base_folder, SUFFIXES)
    if not (scheme or path):
        return _hub(name, source.data_revision, subset or task, access.hub_token)
    refuse_revision("data_revision", source.data_revision, name)
    if path and path.is_dir():
        return _folder(path, subset or task, bool(subset), source.wants_texts)
    if subset:
        raise InputError(f'subset: "{name}" has none. Leave it out.')
    if path:
        return local_files(str(path), Files({"train": [File(path, name)]}))
    if scheme == "sql":
        return remote.in_database(name, source.query, access, keep_order)
    if scheme == "s3":
        return remote.in_s3(parameter, name, access.aws, source.wants_texts)
    return (
        remote.at_url(parameter, name)
        if scheme.startswith("http")
        else remote.in_bucket(parameter, name, source.wants_texts)
    )
