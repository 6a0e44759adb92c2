"""Finding what is damaged in a store."""

import re

from prefect_finetune.lineage.notes import Notes, read_each, read_tags
from prefect_finetune.spec.references import Record
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import ARTIFACT_FOLDERS, MANIFEST

_REBUILD = "Repeat the run that made it, or remove its folder."


class _Key(Record):
    artifact: str


def _artifacts(store: Store, folders: list[str]) -> list[str]:
    files = (f"{folder}/{name}" for folder in folders for name in store.backend.listing(folder))
    return sorted(file.removesuffix(f"/{MANIFEST}") for file in files if _is_manifest(file))


def _is_manifest(file: str) -> bool:
    """Only under the store's own sort of name: a user's files may share its bucket."""
    return bool(re.fullmatch(rf"(\w+/[0-9a-f]{{20}}|checkpoints/[0-9a-f]{{32}}/[^/]+)/{MANIFEST}", file))


def unreadable_records(store: Store) -> list[str]:
    """Describe each damaged record among those that say what is needed: tags, manifests, notes and keys."""
    tags, damaged = read_tags(store)
    tagged = [path for tag in tags.values() if tag.artifact for path in tag.trail if path]
    paths = {*_artifacts(store, ARTIFACT_FOLDERS), *filter(store.backend.listing, tagged)}
    manifests, _ = read_each(store.peek, sorted(paths))
    notes = [f"notes/{name}" for name in store.backend.listing("notes") if name.endswith("/lineage.json")]
    _, torn_notes = read_each(lambda path: store.read_as(path, Notes), notes)
    keys = [f"keys/{name}" for name in store.backend.listing("keys") if name.endswith(".json")]
    _, torn_keys = read_each(lambda path: store.read_as(path, _Key), keys)
    return [
        *damaged.values(),
        *(f"{path} has no valid manifest. {_REBUILD}" for path, found in manifests.items() if not found),
        *(f"{problem}. Restore it from a backup, or remove it." for problem in (torn_notes | torn_keys).values()),
    ]


def verify(store: Store) -> tuple[list[Artifact], list[str]]:
    """Check every artifact against its manifest. Returns the sound ones, and all that is damaged."""
    tags, _ = read_tags(store)
    tagged = [tag.artifact for tag in tags.values() if tag.artifact]
    stored = _artifacts(store, [*ARTIFACT_FOLDERS, "checkpoints"])
    sound, damaged = read_each(store.verify, sorted({*stored, *tagged}))
    # A live run replaces its checkpoints, and gc may be at work.
    problems = [
        f"{problem}. {_REBUILD}"
        for path, problem in damaged.items()
        if path in tagged or store.backend.read(f"{path}/{MANIFEST}") is not None
    ]
    return list(sound.values()), list(dict.fromkeys([*unreadable_records(store), *problems]))
