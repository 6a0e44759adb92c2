"""A model's replies, kept by the text that it was asked, so that no row is paid for twice."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prefect_finetune.keys import digest
from prefect_finetune.spec.references import Record
from prefect_finetune.store.artifacts import Store

_SAVE_SECONDS = 5


class Reply(Record):
    text: str
    """Empty if the model refused the row."""
    seconds: float = 0
    """Its share of the time."""
    dollars: float | None = None


class Replies:
    """Each save is a file of its own, so that writers never meet, and S3 is not asked once for each row."""

    def __init__(self, store: Store, question: Any) -> None:
        """`question` is all that decides a reply, besides the row."""
        self.key = digest(question)[:32]
        self._store = store
        self._folder = f"replies/{self.key}"
        self._known: dict[str, Any] = {}
        self._unsaved: dict[str, Any] = {}
        self._saved_at = time.monotonic()

    def read(self) -> None:
        files = [f"{self._folder}/{name}" for name in self._store.backend.listing(self._folder)]
        with ThreadPoolExecutor(8) as threads:
            for record in filter(None, threads.map(self._store.read_record, files)):
                self._known |= record["replies"]

    def get(self, row: Any) -> Reply | None:
        found = self._known.get(digest(row)[:32])
        return Reply.model_validate(found) if found else None

    def add(self, row: Any, reply: Reply) -> None:
        name = digest(row)[:32]
        self._known[name] = self._unsaved[name] = reply.model_dump()
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            self._store.write_record(f"{self._folder}/{uuid.uuid4().hex}.json", {"replies": self._unsaved})
        self._unsaved = {}
        self._saved_at = time.monotonic()
