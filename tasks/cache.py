"""Doing a piece of work once, however many runs and machines ask for it."""

import threading
from collections.abc import Callable

from prefect_finetune.keys import candidates
from prefect_finetune.spec.jobs import Key
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import Lookup, look_up
from prefect_finetune.tasks.monitor import say


def find(store: Store, key: Key, refresh: bool, rehearsal: bool = False) -> Lookup:
    return Lookup(None, "refresh=true") if refresh else look_up(store, candidates(key, rehearsal))


def find_or_make(
    store: Store,
    key: Key,
    make: Callable[[Key, threading.Event], Artifact],
    explain_hit: Callable[[Artifact], str],
    refresh: bool = False,
    rehearsal: bool = False,
) -> tuple[Artifact, bool]:
    """The key's artifact, and whether it was cached.

    `make` runs under the key's lock. It gets the key to point and an event that is set if the lock is lost.
    """
    found = find(store, key, refresh, rehearsal)
    if found.artifact is None:
        own = candidates(key, rehearsal)[0]
        waiting = f"{key.stage}: another run is doing the same work, so this one waits for it."
        with store.backend.lock(own.digest, lambda: say(waiting)) as lost:
            found = find(store, key, refresh, rehearsal)
            if found.artifact is None:
                say(f"{key.stage}: cache miss: {found.reason}.")
                return make(own, lost), False
    say(f"{key.stage}: cache hit: {explain_hit(found.artifact)}")
    return found.artifact, True
