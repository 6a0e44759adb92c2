"""Signs of life between a coordinator and its remote job. They go through the store, which both must reach anyway."""

import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, Self

from prefect_finetune.errors import FinetuneError
from prefect_finetune.spec.orders import Tether
from prefect_finetune.store import Store

Side = Literal["coordinator", "job"]


def last_beat(store: Store, folder: str, side: Side) -> dict[str, Any]:
    return store.read_record(f"{folder}/{side}.json") or {}


class Pulse:
    """Keeps rewriting this side's record, and reading the other's.

    Silence is counted in looks that found nothing new, so neither clocks nor an outage of the store matter.
    """

    def __init__(
        self, store: Store, tether: Tether, side: Side, on_look: Callable[["Pulse"], None] | None = None
    ) -> None:
        self.store = store
        self.tether = tether
        self.side = side
        self.says: dict[str, Any] = {}
        self.heard: dict[str, Any] = {}
        self._on_look = on_look
        self._interval = min(5, tether.silence_seconds / 20)
        self._quiet_looks = 0
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    @property
    def silent(self) -> bool:
        """Whether the other side has been heard from, or should have been, and has gone quiet."""
        return self._quiet_looks * self._interval > self.tether.silence_seconds

    def beat(self) -> None:
        record = {"token": self.tether.token, "beat": uuid.uuid4().hex, **self.says}
        self.store.write_record(f"{self.tether.folder}/{self.side}.json", record)

    def _look(self) -> None:
        record = last_beat(self.store, self.tether.folder, "job" if self.side == "coordinator" else "coordinator")
        if record.get("token") == self.tether.token and record != self.heard:
            self.heard, self._quiet_looks = record, 0
        elif self.heard or self.side == "job":  # a job may take long to start; its coordinator is there first
            self._quiet_looks += 1
        if self._on_look:
            self._on_look(self)

    def _keep_beating(self) -> None:
        while not self._ended.is_set():
            for act in (self._look, self.beat):
                with suppress(FinetuneError):
                    act()
            self._ended.wait(self._interval)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join(timeout=5)
