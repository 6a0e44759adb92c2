"""Doing a piece of work once. The store's manifests alone say what has been done."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from prefect_finetune.keys import candidates
from prefect_finetune.report.progress import log
from prefect_finetune.spec.jobs import Execution, Key
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import find_cached


@dataclass(frozen=True)
class Entry:
    artifact: Artifact | None = None
    cached: bool = False
    """Whether another run has made it."""
    lock_lost: threading.Event | None = None


def key_lock(store: Store, key: Key) -> AbstractContextManager[threading.Event]:
    waiting = f"{key.stage}: another run is doing the same work, so this one waits for it."
    return store.backend.lock(key.digest, lambda: log(waiting))


@contextmanager
def cache_entry(
    store: Store, key: Key, explain_hit: Callable[[Artifact], str], execution: Execution | None = None
) -> Iterator[Entry]:
    """Yield what the store has under a key. If that is nothing, the caller holds the key's lock, and makes it."""
    execution = execution or Execution()
    found = find_cached(store, key, execution)
    if found.artifact is None:
        with key_lock(store, candidates(key, execution.rehearsal)[0]) as lost:
            found = find_cached(store, key, execution)
            if found.artifact is None:
                log(f"{key.stage}: cache miss: {found.reason}.")
                yield Entry(lock_lost=lost)
                return
    if found.made_by(execution):
        log(f"{key.stage}: this run has finished it already.")
        yield Entry(found.artifact)
    else:
        log(f"{key.stage}: cache hit: {explain_hit(found.artifact)}")
        yield Entry(found.artifact, cached=True)
