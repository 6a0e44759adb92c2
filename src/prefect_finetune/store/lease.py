"""A lock for object stores, built on conditional writes.

The holder keeps rewriting one object. A waiter takes over once that object has stayed the same for the
whole term, counted in the waiter's own looks at it: machines need not agree on the time, and an outage
of the store does not count against the holder.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from prefect_finetune.errors import StoreError

if TYPE_CHECKING:
    from prefect_finetune.store.s3 import S3Backend

TERM_SECONDS = 30.0
_RENEWALS_PER_TERM = 6
_LOOKS_PER_TERM = 30


class Lease:
    def __init__(self, objects: "S3Backend", path: str, term: float = TERM_SECONDS) -> None:
        self.objects = objects
        self.path = path
        self.term = term
        self.name = uuid.uuid4().hex

    def _read(self) -> tuple[str | None, str | None]:
        """The holder and the object's version."""
        content, version = self.objects.read_versioned(self.path) or (b"", None)
        try:
            return json.loads(content)["holder"], version
        except (ValueError, KeyError, TypeError):
            return None, version

    def _write(self, holder: str | None, version: str | None) -> bool:
        # A version is a hash of the content, so each write has to differ from the last.
        content = json.dumps({"holder": holder, "nonce": uuid.uuid4().hex}).encode()
        return self.objects.write_if(self.path, content, version) is not None

    def _acquire(self, on_wait: Callable[[], None]) -> None:
        watched = None
        looks = 0
        while True:
            holder, version = self._read()
            if holder == self.name:  # our write arrived and its answer was lost
                return
            looks = looks + 1 if version == watched else 0
            if holder is None or looks > _LOOKS_PER_TERM:
                if self._write(self.name, version):
                    return
            elif version != watched:
                if watched is None:
                    on_wait()
                watched = version
            time.sleep(self.term / _LOOKS_PER_TERM)

    def _renew(self, released: threading.Event, lost: threading.Event) -> None:
        while not released.wait(self.term / _RENEWALS_PER_TERM):
            with suppress(StoreError):  # an outage keeps waiters out too; the next renewal settles it
                holder, version = self._read()
                if holder != self.name:
                    lost.set()
                    return
                self._write(self.name, version)

    @contextmanager
    def hold(self, on_wait: Callable[[], None]) -> Iterator[threading.Event]:
        self._acquire(on_wait)
        released, lost = threading.Event(), threading.Event()
        renewer = threading.Thread(target=self._renew, args=(released, lost), daemon=True)
        renewer.start()
        try:
            yield lost
        finally:
            released.set()
            renewer.join()
            with suppress(StoreError):  # unreleased, it expires by itself
                holder, version = self._read()
                if holder == self.name:
                    self._write(None, version)
