"""A dataset's files by split, pinned to their content."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from prefect_finetune.data.reader import beir, conll, documents
from prefect_finetune.data.reader.files import File, suffix_of
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed
from prefect_finetune.keys import digest, file_digest
from prefect_finetune.store.access import AwsAccess

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_TABLES = (".csv", ".tsv", ".tab", ".psv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".xlsx")
SUFFIXES = (*_TABLES, *conll.SUFFIXES)
_HIDDEN = re.compile(r"(^|/)(\.|~\$)")
_NOT_DATA = re.compile(r"(^|/)([._]|~\$)|(^|/)(readme|license|dataset_info|dataset_dict|state)[^/]*$", re.IGNORECASE)


@dataclass
class Files:
    splits: dict[str, list[File]]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Located:
    description: str
    content: str
    """Changes whenever the rows could."""
    fetch: Callable[[Path], Files]
    """Given an empty folder to work in."""
    unchanged: Callable[[], bool] = lambda: True


@dataclass(frozen=True)
class Access:
    base_folder: Path = Path()
    hub_token: str | None = field(default=None, repr=False)
    aws: AwsAccess = field(default_factory=AwsAccess)
    database: Callable[[str], Any] | None = None
    """From a block's name to its SQLAlchemy engine."""


def _split_of(name: str) -> tuple[str, bool] | None:
    """The split that a path names, and whether it names nothing else."""
    path = PurePosixPath(name.lower())
    for part in (path.name.partition(".")[0], *reversed(path.parts[:-1])):
        words = [word for word in re.findall(r"[a-z]+", part) if word != "of"]
        found = {SPLITS[word] for word in words if word in SPLITS}
        if len(found) == 1:
            split = found.pop()
            if split != "train" and words[1:] in (["matched"], ["mismatched"]):
                return f"{split}_{words[1]}", True
            return split, len(words) == 1
    return None


def _are_tables(names: list[str], is_meant: bool) -> bool:
    """A .txt file may be either. Where documents are meant, only the files' own names can say otherwise."""
    if any(suffix_of(name) != ".txt" for name in names):
        return False
    if not is_meant:
        return _are_shards(names) or any(map(_split_of, names))
    splits = [_split_of(PurePosixPath(name).name) for name in names]
    return all(splits) or ("train", True) in splits


def documents_among(names: Iterable[str], is_meant: bool) -> dict[str, list[str]]:
    """Return a folder's text and Markdown files by split, or nothing if it holds tables."""
    visible = sorted(name for name in names if not _HIDDEN.search(name))
    texts = [name for name in visible if suffix_of(name) in documents.SUFFIXES]
    data = [name for name in visible if suffix_of(name) in (*SUFFIXES, *documents.SUFFIXES)]
    data = [name for name in data if not _NOT_DATA.search(name)]
    own = [name for name in data if name in texts]
    if 2 * len(own) <= len(data) or _are_tables(own, is_meant):
        return {}
    splits = defaultdict(list)
    for name in texts:
        top, _, rest = name.lower().partition("/")
        splits[SPLITS.get(top, "train") if rest else "train"].append(name)
    return dict(splits)


def _are_shards(names: list[str]) -> bool:
    return len({re.sub(r"[\d_-]+|[0-9a-f-]{36}", "", name) for name in names}) == 1


def left_unread(place: str, names: Iterable[str], splits: dict[str, list[str]]) -> list[str]:
    """Return a note on the files beside a folder's documents, if there are any."""
    read = {name for group in splits.values() for name in group}
    others = sorted(name for name in names if name not in read and not _HIDDEN.search(name))
    return [f"Not read from {place}: {listed(others)}."] if others else []


def sort_into_splits(place: str, names: Iterable[str]) -> tuple[dict[str, list[str]], list[str]]:
    """A folder's files by split, and notes on what was left out or joined."""
    names = sorted(name for name in names if suffix_of(name) in SUFFIXES and not _NOT_DATA.search(name))
    exact: dict[str, list[str]] = defaultdict(list)
    loose: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if found := _split_of(name):
            split, is_exact = found
            (exact if is_exact else loose)[split].append(name)
    splits = dict(loose | exact)
    if not splits and _are_shards(names):
        splits = {"train": names}
    if not splits:
        have = f"it has {listed(names)}" if names else "it has no file of rows"
        raise InputError(f"data: {place} should hold files named train, validation and test; {have}. Give one file.")
    notes = []
    for split, files in splits.items():
        if len({(PurePosixPath(name).parent, suffix_of(name)) for name in files}) > 1:
            raise InputError(
                f"data: {place} has several {split} sets ({listed(files)}). Give one file, or a subfolder."
            )
        if len(files) > 1 and split not in exact:
            notes.append(f"{listed(files)} together are the {split} split.")
    read = [beir.lookups_among(names), *splits.values()]
    if unused := [name for name in names if not any(name in files for files in read)]:
        notes.append(f"Not read from {place}: {listed(unused)}.")
    return splits, notes


def _version(file: File) -> list[str]:
    return [suffix_of(file.name), *(file_digest(each.path) for each in file.documents or (file, *file.lookups))]


def local_files(description: str, files: Files, extra: Path | None = None) -> Located:
    def content() -> str:
        # Bytes, not sizes and times, which an edit can leave as they were.
        try:
            splits = {split: list(map(_version, group)) for split, group in files.splits.items()}
        except OSError as error:
            raise InputError(f"data: cannot read {error.filename} ({error.strerror}). Check the file.") from None
        return digest([splits, file_digest(extra) if extra else None])

    pinned = content()
    return Located(description, pinned, lambda _: files, lambda: content() == pinned)
