"""Doing a piece of work once, however many runs and machines ask for it."""

import threading
from collections.abc import Callable

from prefect_finetune.keys import candidates
from prefect_finetune.spec.jobs import Key
from prefect_finetune.spec.orders import Execution
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import Lookup, look_up
from prefect_finetune.tasks.monitor import say


def find(store: Store, key: Key, execution: Execution) -> Lookup:
    found = look_up(store, candidates(key, execution.rehearsal))
    return Lookup(None, "refresh=true") if execution.refresh and not _is_own(found, execution) else found


def _is_own(found: Lookup, execution: Execution) -> bool:
    return found.run_id is not None and found.run_id == execution.run_id


def find_or_make(
    store: Store,
    key: Key,
    make: Callable[[Key, threading.Event], Artifact],
    explain_hit: Callable[[Artifact], str],
    execution: Execution,
) -> tuple[Artifact, bool]:
    """The key's artifact, and whether it was cached.

    `make` runs under the key's lock. It gets the key to point and an event that is set if the lock is lost.
    """
    found = find(store, key, execution)
    if found.artifact is None:
        own = candidates(key, execution.rehearsal)[0]
        waiting = f"{key.stage}: another run is doing the same work, so this one waits for it."
        with store.backend.lock(own.digest, lambda: say(waiting)) as lost:
            found = find(store, key, execution)
            if found.artifact is None:
                say(f"{key.stage}: cache miss: {found.reason}.")
                return make(own, lost), False
    if _is_own(found, execution):
        say(f"{key.stage}: this run has finished it already.")
        return found.artifact, False
    say(f"{key.stage}: cache hit: {explain_hit(found.artifact)}")
    return found.artifact, True
