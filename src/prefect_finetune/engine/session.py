"""A rank's ties to the process that launched it: events go out, a request to stop comes in."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from prefect_finetune.spec.jobs import (
    CORES_VARIABLE,
    LAUNCHER_VARIABLE,
    MODELS_VARIABLE,
    STOP_FILE,
    Event,
    Note,
    Progress,
)

Advance = Callable[[int], None]
"""It is told each number of rows that have been done."""


def uncounted(rows: int) -> None:
    """Stands in for an `Advance` where nobody watches."""


class Session:
    def __init__(self, folder: Path, send: Callable[[Event], object], rank: int = 0, local_rank: int = 0) -> None:
        self.folder = folder
        self.models = Path(os.environ.get(MODELS_VARIABLE, folder))
        self.send = send
        self.rank = rank
        self.local_rank = local_rank
        self._signalled = False
        self.caveats: dict[str, str] = {}

    @classmethod
    def attach(cls, folder: Path) -> Self:
        """Keep standard output for events, and end with the launcher."""
        events = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        if launcher := os.environ.get(LAUNCHER_VARIABLE):
            threading.Thread(target=_exit_with, args=(int(launcher), folder), daemon=True).start()
        rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
        if cores := os.environ.get(CORES_VARIABLE):
            os.sched_setaffinity(0, json.loads(cores)[local_rank])
        return cls(folder, lambda event: os.write(events, f"{event.model_dump_json()}\n".encode()), rank, local_rank)

    def report(self, event: Event) -> None:
        """Send an event that every rank has: a note once, and any other once for each node's launcher."""
        if (self.rank if isinstance(event, Note) else self.local_rank) == 0:
            self.send(event)

    def note(self, message: str) -> None:
        self.report(Note(message=message))

    def warn(self, message: str) -> None:
        self.report(Note(message=message, level="warning"))

    def caveat(self, check: str, message: str) -> None:
        """Warn of something that bears on the result, and so is kept with it."""
        self.caveats[check] = f"{self.caveats.get(check, '')} {message}".lstrip()
        self.warn(message)

    def counting(self, total: int, done: int = 0) -> Advance:
        """Reports progress through `total` rows. Call it with each number that has been done."""
        first = done
        started = time.monotonic()

        def count(rows: int) -> None:
            nonlocal done
            done = min(total, done + rows)
            if done > first:
                speed = (done - first) / (time.monotonic() - started)
                self.report(Progress(unit="row", done=done, total=total, per_second=speed))

        return count

    def defer_signals(self) -> None:
        """From now on, SIGTERM and SIGINT only ask to stop, which the loop does after a checkpoint."""

        def remember(*_: object) -> None:
            self._signalled = True

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, remember)

    @property
    def stop_requested(self) -> bool:
        return self._signalled or (self.folder / STOP_FILE).exists()


def _exit_with(launcher: int, folder: Path) -> None:
    # torchrun gives each rank a session of its own, so no signal to the launcher's group arrives here.
    # A dead launcher no longer holds the key's lock, so there is no last checkpoint.
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.25)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    for own in {folder, os.environ.get(MODELS_VARIABLE, folder)}:
        shutil.rmtree(own, ignore_errors=True)
    os._exit(1)
