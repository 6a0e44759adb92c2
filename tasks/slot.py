"""A trial's share of a process that runs several at once, each in a thread."""

import threading
from contextvars import ContextVar
from dataclasses import dataclass, field

from prefect_finetune.errors import Cancelled


@dataclass(frozen=True)
class Slot:
    label: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    """For the engine, if it runs on this machine."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Signals reach only the main thread, which passes them on by this."""

    @property
    def reason_to_stop(self) -> Cancelled | None:
        return Cancelled("Its sweep was stopped. Run the sweep again to resume.") if self.stop.is_set() else None


slot: ContextVar[Slot] = ContextVar("slot", default=Slot())  # noqa: B039  # never stopped, and never changed
