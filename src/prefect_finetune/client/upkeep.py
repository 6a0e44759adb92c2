"""Tags, and the removal and checking of what is stored."""

from contextlib import suppress
from typing import Any

import httpx
from prefect.settings import get_current_settings

from prefect_finetune.client.location import current_store
from prefect_finetune.errors import InputError
from prefect_finetune.lineage.damage import verify
from prefect_finetune.lineage.garbage import Ages, collect, find_garbage
from prefect_finetune.lineage.notes import read_tags
from prefect_finetune.spec.fields import seconds_in
from prefect_finetune.spec.outcome import Outcome
from prefect_finetune.store.index import resolve
from prefect_finetune.store.live_runs import mark_live
from prefect_finetune.store.tags import set_tag, undo_move


def move_tag(name: str, reference: str | None, undo: bool = False) -> dict[str, Any]:
    """Point a tag at something, or at nothing, or take back its latest move."""
    name = str(Outcome.parse({"tag": name}).tag)
    store = current_store()
    with mark_live(store):
        was_damaged = name in read_tags(store)[1]
        if undo:
            before, now = undo_move(store, name)
        else:
            now = None if reference is None else resolve(store, reference).path
            before = set_tag(store, name, now)
    if not (undo or now or before or was_damaged):
        raise InputError(f'There is no tag "{name}". `prefect-finetune ls tags` shows the tags.')
    if get_current_settings().api.url:  # otherwise `up` does it
        from prefect_finetune.report.events import announce_tag

        with suppress(httpx.HTTPError):  # the tag has moved, and `up` announces that once it can
            announce_tag(store, name)
    artifact_type, _, artifact_id = (now or "").partition("s/")
    return {"tag": name, "kind": artifact_type or None, "id": artifact_id or None, "before": before}


def list_tags() -> dict[str, Any]:
    store = current_store()
    tags, damaged = read_tags(store)
    rows = [
        {"tag": name, "artifact": tag.artifact, "moves": len(tag.history), "moved": tag.history[-1].at}
        for name, tag in tags.items()
        if tag.artifact
    ]
    return {"store": store.uri, "tags": rows, "damaged": list(damaged.values())}


def _seconds(option: str, text: str) -> float:
    try:
        return seconds_in(text)
    except ValueError as error:
        raise InputError(f'{option}: "{text}" is not valid: {error}.') from None


def remove_garbage(dry_run: bool, unused_for: str | None, abandoned_for: str) -> dict[str, Any]:
    unused = None if unused_for is None else _seconds("--unused-for", unused_for)
    ages = Ages(_seconds("--abandoned-for", abandoned_for), unused)
    store = current_store()
    garbage = (find_garbage if dry_run else collect)(store, ages)
    removed = [{"path": each.path, "bytes": each.bytes, "reason": each.reason} for each in garbage]
    return {"store": store.uri, "dry_run": dry_run, "bytes": sum(each.bytes for each in garbage), "removed": removed}


def find_damage() -> dict[str, Any]:
    store = current_store()
    sound, problems = verify(store)
    size = sum(entry.size for artifact in sound for entry in artifact.manifest.files.values())
    return {"store": store.uri, "sound": len(sound), "bytes": size, "damaged": problems}
