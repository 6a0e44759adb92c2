"""A run's sign to gc that it is alive. gc keeps whatever has been used since the oldest live run began."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect_finetune.errors import FinetuneError
from prefect_finetune.store.artifacts import Store

_BEAT_SECONDS = 60
_SILENCE_SECONDS = 1800


@contextmanager
def mark_live(store: Store) -> Iterator[None]:
    folder = f"live/{uuid.uuid4().hex}"
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(_BEAT_SECONDS):
            with suppress(FinetuneError):
                store.backend.write(f"{folder}/beat", b"")

    store.require_known_format()
    store.backend.write(f"{folder}/start", b"")
    store.in_use.clear()  # stamps from before this start would not protect anything
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        with suppress(FinetuneError):
            store.backend.delete(folder)


def live_starts(store: Store) -> list[float]:
    """When each live run began, by the store's clock."""
    signs = store.backend.listing("live")
    alive = {path.partition("/")[0] for path, sign in signs.items() if time.time() - sign.modified < _SILENCE_SECONDS}
    return [signs[f"{run}/start"].modified for run in alive if f"{run}/start" in signs]
