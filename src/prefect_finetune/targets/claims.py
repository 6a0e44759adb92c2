"""Which job has which of a target's GPUs or machines, where the infrastructure would give two jobs the same ones."""

from collections.abc import Iterable
from typing import Any

from prefect_finetune.spec.jobs import Channel
from prefect_finetune.store import Store
from prefect_finetune.store.heartbeat import COORDINATOR, last_beat


def _last_heard(store: Store, channel: Channel) -> float:
    """By the store's clock. A job may outlive its coordinator, so a heartbeat of either counts."""
    if last_beat(store, channel.folder, COORDINATOR).get("token") != channel.token:
        return 0
    return max((entry.modified for entry in store.backend.listing(channel.folder).values()), default=0)


def _held(store: Store, record: dict[str, Any], since: float) -> dict[str, Any]:
    return {name: job for name, job in record.get("held", {}).items() if _last_heard(store, Channel(**job)) > since}


def taken(store: Store, path: str, since: float = 0) -> set[str]:
    """Return the names that a job, alive after `since`, has claimed and not finished with."""
    return set(_held(store, store.read_record(path) or {}, since))


def claim(store: Store, path: str, channel: Channel, names: Iterable[str], wanted: int = 1) -> list[str] | None:
    """Return the first free names, which are now this job's for as long as it lives, or None if too few are free."""
    candidates, claimed = list(names), list[str]()

    def take(record: dict[str, Any]) -> dict[str, Any] | None:
        held = _held(store, record, _last_heard(store, channel) - channel.silence_seconds)
        claimed[:] = [name for name in candidates if name not in held][:wanted]
        return {"held": held | dict.fromkeys(claimed, channel.model_dump())} if len(claimed) == wanted else None

    store.update_record(path, take)
    return claimed if len(claimed) == wanted else None
