"""Signs of life between the processes of a remote job. They go through the store, which all must reach anyway."""

import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from prefect_finetune.errors import FinetuneError
from prefect_finetune.spec.orders import Tether
from prefect_finetune.store.artifacts import Store

COORDINATOR = "coordinator"


def last_beat(store: Store, folder: str, side: str) -> dict[str, Any]:
    return store.read_record(f"{folder}/{side}.json") or {}


class Ear:
    """Follows one side's record.

    Silence is counted in looks that found nothing new, so neither clocks nor an outage of the store matter.
    """

    def __init__(self, store: Store, tether: Tether, side: str, interval: float) -> None:
        self.heard: dict[str, Any] = {}
        self._store, self._tether, self._side, self._interval = store, tether, side, interval
        self._quiet_looks = 0

    def look(self) -> None:
        record = last_beat(self._store, self._tether.folder, self._side)
        if record.get("token") == self._tether.token and record != self.heard:
            self.heard, self._quiet_looks = record, 0
        elif self.heard or self._side == COORDINATOR:  # others may take long to start; a coordinator is there first
            self._quiet_looks += 1

    @property
    def silent(self) -> bool:
        """Whether that side has been heard from, or should have been, and has gone quiet."""
        return self._quiet_looks * self._interval > self._tether.silence_seconds


class Pulse:
    """Keeps rewriting this side's record, and reading those of others."""

    def __init__(
        self,
        store: Store,
        tether: Tether,
        side: str,
        on_look: Callable[["Pulse"], None] | None = None,
        hears: list[str] | None = None,
        interval: float = 5,
    ) -> None:
        self.store = store
        self.tether = tether
        self.side = side
        self.says: dict[str, Any] = {}
        self._on_look = on_look
        self._interval = min(interval, tether.silence_seconds / 20)
        others = hears or ["job" if side == COORDINATOR else COORDINATOR]
        self.ears = [Ear(store, tether, other, self._interval) for other in others]
        self._writing = threading.Lock()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    @property
    def heard(self) -> dict[str, Any]:
        return self.ears[0].heard

    @property
    def silent(self) -> bool:
        return self.ears[0].silent

    def beat(self) -> None:
        with self._writing:  # or an older record could land after a newer one
            record = {"token": self.tether.token, "beat": uuid.uuid4().hex, **self.says}
            self.store.write_record(f"{self.tether.folder}/{self.side}.json", record)

    def say(self, **news: Any) -> None:
        """At once, if the store allows; the next beat repeats it anyway."""
        self.says = self.says | news
        with suppress(FinetuneError):
            self.beat()

    def _look(self) -> None:
        for ear in self.ears:
            ear.look()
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
