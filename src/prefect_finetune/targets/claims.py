"""Which attempt has which of a target's GPUs or machines, where the infrastructure would give two the same ones."""

from collections.abc import Iterable
from typing import Any

from prefect_finetune.launch.heartbeat import attempt_folder
from prefect_finetune.store import Store
from prefect_finetune.targets.allocation import Request


def _last_heard(store: Store, token: str) -> float:
    """By the store's clock. A node may outlive its coordinator, so a heartbeat of either counts."""
    return max((entry.modified for entry in store.backend.listing(attempt_folder(token)).values()), default=0)


def _holders(store: Store, record: dict[str, Any], since: float) -> dict[str, str]:
    return {name: token for name, token in record.get("holders", {}).items() if _last_heard(store, token) > since}


def taken(store: Store, path: str, since: float = 0) -> set[str]:
    """Return the names that an attempt, alive after `since`, has claimed and not finished with."""
    return set(_holders(store, store.read_record(path) or {}, since))


def claim(store: Store, path: str, request: Request, names: Iterable[str], wanted: int = 1) -> list[str] | None:
    """Return the first free names, which are now this attempt's while it lives, or None if too few are free."""
    candidates = list(names)
    claimed: list[str] = []

    def take(record: dict[str, Any]) -> dict[str, Any] | None:
        holders = _holders(store, record, _last_heard(store, request.token) - request.silence_seconds)
        claimed[:] = [name for name in candidates if name not in holders][:wanted]
        return {"holders": holders | dict.fromkeys(claimed, request.token)} if len(claimed) == wanted else None

    store.update_record(path, take)
    return claimed if len(claimed) == wanted else None
