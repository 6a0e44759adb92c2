"""What a coordinator and its nodes tell each other. It goes through the store, which all must reach anyway.

Each keeps rewriting one record in the attempt's folder. The coordinator's holds the current job under a number, and a
node's holds the events and the outcome of the job with that number.
"""

import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import Field, ValidationError

from prefect_finetune.errors import FinetuneError
from prefect_finetune.spec.jobs import Event, Failure, Job, Progress, RawResult
from prefect_finetune.spec.references import Record
from prefect_finetune.store import Store

JOBS = "jobs"
_BEAT_SECONDS = 1


class Beat(Record):
    beat: str = ""
    """New with each write."""


class Orders(Beat):
    """The coordinator's record."""

    target: str
    key: str
    """The digest of the run's work."""
    nodes: int
    silence_seconds: float
    number: int = 0
    job: Annotated[Job, Field(discriminator="action")] | None = None
    abort: bool = False
    """A node has failed, so no checkpoint of this job can be made."""
    leave: bool = False
    """The attempt is over. A node that is training saves a checkpoint first."""


class Report(Beat):
    """A node's record."""

    host: str
    addresses: list[str] = Field(default_factory=list)
    meeting_port: int = 0
    """Where the first node waits for the others, at one of its addresses."""
    ready: bool = False
    number: int = 0
    torchrun_port: int = 0
    progress: Progress | None = None
    events: dict[int, Annotated[Event, Field(discriminator="event")]] = Field(default_factory=dict)
    """The latest of the others, by their serial numbers."""
    result: RawResult | None = None
    failure: Failure | None = None
    left: Failure | None = None
    """Why it has ended."""


B = TypeVar("B", bound=Beat)


def attempt_folder(token: str) -> str:
    return f"{JOBS}/{token}"


def orders_path(token: str) -> str:
    return f"{attempt_folder(token)}/coordinator.json"


def report_path(token: str, node: int) -> str:
    return f"{attempt_folder(token)}/node-{node}.json"


def read_beat(store: Store, path: str, shape: type[B]) -> B | None:
    try:
        return shape.model_validate(store.read_record(path))
    except ValidationError:  # there is none, or another version has written it
        return None


def all_started(store: Store, token: str, nodes: int) -> bool:
    return all(store.read_record(report_path(token, node)) for node in range(nodes))


class Peer(Generic[B]):
    """Follows another's record."""

    def __init__(self, path: str, shape: type[B]) -> None:
        self._path = path
        self._shape = shape
        self.latest: B | None = None
        self.quiet_polls = 0
        self.polled_at = time.monotonic()

    def poll(self, store: Store) -> None:
        found = read_beat(store, self._path, self._shape)
        self.polled_at = time.monotonic()
        if found and found != self.latest:
            self.latest = found
            self.quiet_polls = 0
        else:
            self.quiet_polls += 1


class Heartbeat(Generic[B]):
    """Keeps rewriting one record, and reading those of its peers."""

    def __init__(self, store: Store, path: str, record: B, peers: Sequence[Peer[Any]], silence_seconds: float) -> None:
        self.record = record
        self._store = store
        self._path = path
        self._peers = peers
        self._silence_seconds = silence_seconds
        self._interval = min(_BEAT_SECONDS, silence_seconds / 20)
        self._writing = threading.Lock()
        self._polling = threading.Lock()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def is_silent(self, peer: Peer[Any]) -> bool:
        """Silence is counted in polls that found nothing new, so neither clocks nor an outage of the store matter."""
        return peer.quiet_polls * self._interval > self._silence_seconds

    def change(self, **news: Any) -> None:
        """The next beat takes the news along."""
        self.record = self.record.model_copy(update=news)

    def announce(self, **news: Any) -> None:
        """Write the news at once if the store allows. The next beat repeats it anyway."""
        self.change(**news)
        with suppress(FinetuneError):
            self.beat()

    def beat(self) -> None:
        with self._writing:  # or an older record could land after a newer one
            self._store.write_record(self._path, self.record.model_dump(mode="json") | {"beat": uuid.uuid4().hex})

    def poll(self) -> None:
        with self._polling, suppress(FinetuneError):
            for peer in self._peers:
                peer.poll(self._store)

    def _keep_beating(self) -> None:
        while not self._ended.is_set():
            self.poll()
            with suppress(FinetuneError):
                self.beat()
            self._ended.wait(self._interval)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join(timeout=5)
