"""Finding and removing what nothing needs."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

from prefect_finetune.lineage.notes import all_tags, evaluations_of, read_each, read_notes
from prefect_finetune.store import Store
from prefect_finetune.store.artifacts import ARTIFACT_PATH, GC, MANIFEST, Kind
from prefect_finetune.store.backend import Entry
from prefect_finetune.store.presence import live_starts

_ARTIFACT_FOLDERS = [f"{kind}s" for kind in get_args(Kind) if kind != "checkpoint"]
_SIGNS_OF_LIFE = ("jobs", "crews", "live")
_SIGN_SECONDS = 86400
"""A later run needs a dead coordinator's signs, to stop what that one left behind."""


@dataclass(frozen=True)
class Litter:
    path: str
    reason: str
    bytes: int
    upload: bool = False


@dataclass(frozen=True)
class Ages:
    """In seconds."""

    abandoned: float
    unused: float | None = None
    """None: whole artifacts, and checkpoints that can resume, stay."""


def _needs(store: Store, path: str) -> list[str]:
    """What using, explaining or remaking an artifact takes."""
    if (artifact := store.peek(path)) is None:
        return []
    details = artifact.details
    needs = [f"datasets/{details.get('dataset')}"]
    if artifact.manifest.kind == "model":
        needs += [str((details.get("base") or {}).get("artifact")), f"models/{details.get('base_model')}"]
        needs += [each.path for each in evaluations_of(store, artifact, read_notes(store, path))]
    return [each for each in needs if ARTIFACT_PATH.fullmatch(each)]


def _with_their_needs(store: Store, paths: Iterable[str]) -> set[str]:
    kept, new = set[str](), set(paths)
    while new:
        kept |= new
        new = {need for needs in read_each(lambda path: _needs(store, path), new) for need in needs} - kept
    return kept


class _Survey:
    def __init__(self, store: Store, ages: Ages) -> None:
        self.store, self.ages = store, ages
        # First, so that all that a run wrote before it ended is in the listings.
        self.starts, self.now = live_starts(store), time.time()
        self.used = store.backend.listing("used")

    def _old(self, modified: float, age: float) -> bool:
        return modified < min([self.now - age, *self.starts])

    def _touched(self, path: str, files: dict[str, Entry]) -> float:
        return max(entry.modified for entry in [*files.values(), self.used.get(path, Entry(0, -math.inf))])

    def _folders(self, parents: Iterable[str]) -> dict[str, dict[str, Entry]]:
        """Only those with the store's own kind of name: a user's files may share its bucket."""
        folders: dict[str, dict[str, Entry]] = defaultdict(dict)
        for parent in parents:
            for path, entry in self.store.backend.listing(parent).items():
                if match := re.fullmatch(r"([0-9a-f]{20}|[0-9a-f]{32})/(.+)", path):
                    folders[f"{parent}/{match[1]}"][match[2]] = entry
        return folders

    def _artifacts(self) -> Iterable[Litter]:
        folders, unused = self._folders(_ARTIFACT_FOLDERS), self.ages.unused
        stale = {}
        for path, files in folders.items():
            whole = MANIFEST in files
            age = unused if whole else self.ages.abandoned
            if age is not None and self._old(self._touched(path, files), age):
                stale[path] = "untagged and unused" if whole else "abandoned upload"
        if stale:
            tagged = [path for tag in all_tags(self.store).values() if tag.artifact for path in tag.trail if path]
            recent = folders.keys() - stale.keys() if unused is not None else set()
            for path in sorted(stale.keys() - _with_their_needs(self.store, [*tagged, *recent])):
                yield Litter(path, stale[path], _size(folders[path]))

    def _checkpoints(self) -> Iterable[Litter]:
        keys = {name.rpartition("/")[2]: entry for name, entry in self.store.backend.listing("keys").items()}
        for path, files in self._folders(["checkpoints"]).items():
            key, touched = keys.get(f"{path.partition('/')[2]}.json"), self._touched(path, files)
            # Checkpoints that are newer than their key belong to a `refresh` that has not finished.
            if key and key.modified >= max(file.modified for file in files.values()) and self._old(touched, 0):
                yield Litter(path, "checkpoints of finished work", _size(files))
            elif self.ages.unused is not None and self._old(touched, self.ages.unused):
                yield Litter(path, "checkpoints that nothing resumed", _size(files))
            elif self._old(touched, self.ages.abandoned):
                for name in sorted({file.partition("/")[0] for file in files}):
                    if f"{name}/{MANIFEST}" not in files:
                        own = {file: entry for file, entry in files.items() if file.startswith(f"{name}/")}
                        yield Litter(f"{path}/{name}", "abandoned upload", _size(own))

    def litter(self) -> list[Litter]:
        found = [*self._artifacts(), *self._checkpoints()]
        for path, files in self._folders(_SIGNS_OF_LIFE).items():
            if self._old(self._touched(path, files), max(self.ages.abandoned, _SIGN_SECONDS)):
                found.append(Litter(path, "signs of a run that died", _size(files)))
        for name, entry in self.store.backend.unfinished().items():
            ours = name.partition("/")[0] in (*_ARTIFACT_FOLDERS, "checkpoints")
            counted = "#" not in name and any(name.startswith(f"{each.path}/") for each in found)
            if ours and not counted and self._old(entry.modified, self.ages.abandoned):
                found.append(Litter(name, "abandoned upload", entry.size, upload=True))
        return found


def _size(files: dict[str, Entry]) -> int:
    return sum(entry.size for entry in files.values())


def find_litter(store: Store, ages: Ages) -> list[Litter]:
    return _Survey(store, ages).litter()


def collect(store: Store, ages: Ages) -> list[Litter]:
    """Remove the litter, and return it. `Store._use` is the other half of this."""
    backend = store.backend
    with backend.lock(GC, lambda: None) as lost:
        announced = {_root(each) for each in find_litter(store, ages)}
        store.write_record(f"{GC}.json", {"removing": sorted(announced)})
        removed = []
        try:
            for each in find_litter(store, ages) if announced else ():
                if _root(each) not in announced or lost.is_set():
                    continue
                if each.upload:
                    backend.abandon(each.path)
                else:
                    for path in (f"{each.path}/{MANIFEST}", each.path, f"notes/{each.path}", f"used/{each.path}"):
                        backend.delete(path)
                removed.append(each)
        finally:
            backend.delete(f"{GC}.json")
    return removed


def _root(litter: Litter) -> str:
    return "/".join(litter.path.split("/")[:2])
