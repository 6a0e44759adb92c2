"""Finding and removing what nothing needs."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from prefect_finetune.errors import DamagedArtifact, DiskFull
from prefect_finetune.lineage.damage import unreadable_records
from prefect_finetune.lineage.notes import evaluations_of, in_threads, read_notes
from prefect_finetune.store import Store
from prefect_finetune.store.artifacts import ARTIFACT_FOLDERS, ARTIFACT_PATH, GC, MANIFEST, root_of
from prefect_finetune.store.backend import Entry
from prefect_finetune.store.live_runs import live_starts
from prefect_finetune.store.tags import read_tag, tag_names

_RESULT_SECONDS = 30 * 86400
"""How long Prefect's results stay, unless an age for unused artifacts is given."""
_HEARTBEAT_FOLDERS = ("jobs", "crews", "live")
_HEARTBEAT_SECONDS = 86400
"""A later run needs a dead coordinator's heartbeats, to stop what that one left behind."""


@dataclass(frozen=True)
class Garbage:
    path: str
    reason: str
    bytes: int
    upload: bool = False
    files: tuple[str, ...] = ()
    """If only these go, and not all that is at the path."""


@dataclass(frozen=True)
class Ages:
    """How old, in seconds, something must be for gc to remove it."""

    abandoned: float
    unused: float | None = None
    """None: whole artifacts, and checkpoints that can resume, stay."""


def _needs(store: Store, path: str) -> list[str]:
    """What using, explaining or remaking an artifact takes."""
    artifact = store.peek(path)
    if artifact is None:
        return []
    needs = [f"datasets/{artifact.dataset_id}"]
    if artifact.type == "model":
        model = artifact.as_model
        needs += [f"models/{model.base_model}", f"datasets/{model.replay}", *model.extras]
        if model.base and model.base.artifact:
            needs.append(model.base.artifact)
        needs += [each.path for each in evaluations_of(store, artifact, read_notes(store, path))]
    elif artifact.type == "export":
        needs.append(f"models/{artifact.as_export.model}")
    return [each for each in needs if ARTIFACT_PATH.fullmatch(each)]


def _with_their_needs(store: Store, paths: Iterable[str]) -> set[str]:
    kept: set[str] = set()
    new = set(paths)
    while new:
        kept |= new
        new = {need for needs in in_threads(lambda path: _needs(store, path), new) for need in needs} - kept
    return kept


class _Scan:
    def __init__(self, store: Store, ages: Ages) -> None:
        self.store = store
        self.ages = ages
        # First, so that all that a run wrote before it ended is in the listings.
        self.starts = live_starts(store)
        self.now = time.time()
        self.used = store.backend.listing("used")

    def _old(self, modified: float, age: float) -> bool:
        return modified < min([self.now - age, *self.starts])

    def _touched(self, path: str, files: dict[str, Entry]) -> float:
        return max(entry.modified for entry in [*files.values(), self.used.get(path, Entry(0, -math.inf))])

    def _folders(self, parents: Iterable[str]) -> dict[str, dict[str, Entry]]:
        """Only those with the store's own sort of name: a user's files may share its bucket."""
        folders: dict[str, dict[str, Entry]] = defaultdict(dict)
        for parent in parents:
            for path, entry in self.store.backend.listing(parent).items():
                if match := re.fullmatch(r"([0-9a-f]{20}|[0-9a-f]{32})/(.+)", path):
                    folders[f"{parent}/{match[1]}"][match[2]] = entry
        return folders

    def _artifacts(self) -> Iterable[Garbage]:
        folders = self._folders(ARTIFACT_FOLDERS)
        stale = {}
        for path, files in folders.items():
            whole = MANIFEST in files
            age = self.ages.unused if whole else self.ages.abandoned
            if age is not None and self._old(self._touched(path, files), age):
                stale[path] = "untagged and unused" if whole else "abandoned upload"
        if stale:
            tags = in_threads(lambda name: read_tag(self.store, name), tag_names(self.store))
            tagged = [path for tag in tags if tag.artifact for path in tag.trail if path]
            recent = folders.keys() - stale.keys() if self.ages.unused is not None else set()
            for path in sorted(stale.keys() - _with_their_needs(self.store, [*tagged, *recent])):
                yield Garbage(path, stale[path], _size(folders[path]))

    def _checkpoints(self) -> Iterable[Garbage]:
        keys = {name.rpartition("/")[2]: entry for name, entry in self.store.backend.listing("keys").items()}
        for path, files in self._folders(["checkpoints"]).items():
            key = keys.get(f"{path.partition('/')[2]}.json")
            touched = self._touched(path, files)
            # Checkpoints that are newer than their key belong to a `refresh` that has not finished.
            if key and key.modified >= max(file.modified for file in files.values()) and self._old(touched, 0):
                yield Garbage(path, "checkpoints of finished work", _size(files))
            elif self.ages.unused is not None and self._old(touched, self.ages.unused):
                yield Garbage(path, "checkpoints that nothing resumed", _size(files))
            elif self._old(touched, self.ages.abandoned):
                for name in sorted({file.partition("/")[0] for file in files}):
                    if f"{name}/{MANIFEST}" not in files:
                        own = {file: entry for file, entry in files.items() if file.startswith(f"{name}/")}
                        yield Garbage(f"{path}/{name}", "abandoned upload", _size(own))

    def _results(self) -> Iterable[Garbage]:
        """Prefect keeps one for each flow run and task run. They only refer to artifacts, so no work is lost."""
        age = _RESULT_SECONDS if self.ages.unused is None else self.ages.unused
        files = self.store.backend.listing("results")
        results = {name: entry for name, entry in files.items() if re.fullmatch("[0-9a-f]{32}", name)}
        old = {name: entry for name, entry in results.items() if self._old(entry.modified, age)}
        if old:
            yield Garbage("results", "old results of Prefect runs", _size(old), files=tuple(old))

    def garbage(self) -> list[Garbage]:
        found = [*self._artifacts(), *self._checkpoints(), *self._results()]
        for path, files in self._folders(_HEARTBEAT_FOLDERS).items():
            if self._old(self._touched(path, files), max(self.ages.abandoned, _HEARTBEAT_SECONDS)):
                found.append(Garbage(path, "heartbeats of a run that died", _size(files)))
        for name, entry in self.store.backend.unfinished().items():
            ours = name.partition("/")[0] in (*ARTIFACT_FOLDERS, "checkpoints")
            counted = "#" not in name and any(name.startswith(f"{each.path}/") for each in found)
            if ours and not counted and self._old(entry.modified, self.ages.abandoned):
                found.append(Garbage(name, "abandoned upload", entry.size, upload=True))
        return found


def _size(files: dict[str, Entry]) -> int:
    return sum(entry.size for entry in files.values())


def find_garbage(store: Store, ages: Ages) -> list[Garbage]:
    if problems := unreadable_records(store):
        more = f" `verify` lists {len(problems) - 1:,} more." if problems[1:] else ""
        raise DamagedArtifact(f"gc stops, since it cannot tell what is still needed: {problems[0]}{more}")
    return _Scan(store, ages).garbage()


def collect(store: Store, ages: Ages) -> list[Garbage]:
    """Remove the garbage, and return it."""
    removed: list[Garbage] = []
    while True:
        try:
            return removed + _collect_with_notice(store, ages)
        except DiskFull:  # there is no room even for the lock or the notice
            found = find_garbage(store, ages)
            if not found:
                return removed
            removed.append(_remove(store, max(found, key=lambda each: each.bytes)))


def _collect_with_notice(store: Store, ages: Ages) -> list[Garbage]:
    """`Store._use` is the other half of this."""
    with store.backend.lock(GC, lambda: None) as lost:
        announced = {root_of(each.path) for each in find_garbage(store, ages)}
        store.write_record(f"{GC}.json", {"removing": sorted(announced)})
        try:
            found = find_garbage(store, ages) if announced else []
            return [_remove(store, each) for each in found if root_of(each.path) in announced and not lost.is_set()]
        finally:
            store.backend.delete(f"{GC}.json")


def _remove(store: Store, garbage: Garbage) -> Garbage:
    path = garbage.path
    if garbage.upload:
        store.backend.abandon(path)
    elif garbage.files:
        in_threads(store.backend.delete, [f"{path}/{name}" for name in garbage.files])
    else:
        for each in (f"{path}/{MANIFEST}", path, f"notes/{path}", f"used/{path}"):
            store.backend.delete(each)
    return garbage
