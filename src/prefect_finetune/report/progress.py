"""Showing a job as it runs: log lines, a progress artifact, and a bar if there is a terminal."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Self, cast
from uuid import UUID

import httpx
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.logging import get_run_logger
from rich import progress as rich_progress
from rich.console import Console

from prefect_finetune.errors import Cancelled, printable
from prefect_finetune.scores.progress import hearing_progress
from prefect_finetune.spec.jobs import CheckStarted, Event, Note, Progress

console = Console(stderr=True, highlight=False)

_ARTIFACT_SECONDS = 2
_LOG_SECONDS = 30


def log(message: str, level: int = logging.INFO, bar_shows_it: bool = False) -> None:
    """Log for the person who started the run. The command line shows these records and hides Prefect's own."""
    label = trial_context.get().label
    extra = {"finetune": True, "bar_shows_it": bar_shows_it and not label, "trial": label}
    get_run_logger().log(level, "%s", printable(message), extra=extra)


def describe(progress: Progress) -> str:
    left = timedelta(seconds=round((progress.total - progress.done) / progress.per_second))
    speed = progress.per_second
    parts = [
        f"{progress.unit} {progress.done:,} of {progress.total:,}",
        *(f"{name} {value:.3f}" for name, value in progress.figures.items() if value is not None),
        f"{speed:,.1f} {progress.unit}s/s" if speed >= 1 else f"{1 / speed:.1f} s/{progress.unit}",
        *([f"{left} left"] if progress.done < progress.total else []),
    ]
    return ", ".join(parts)


class Monitor:
    def __init__(self, title: str) -> None:
        self.title = title
        self._bar = rich_progress.Progress(
            rich_progress.TextColumn(title),
            rich_progress.BarColumn(bar_width=None),
            rich_progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=not console.is_terminal or bool(trial_context.get().label),
            redirect_stdout=False,
            refresh_per_second=4,
            transient=True,
        )
        self._line = self._bar.add_task("starting", total=None)
        self._artifact: UUID | None = None
        self._published_at = self._logged_at = -float("inf")
        self._logged_tenth = 0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note):
            log(event.message, logging.getLevelNamesMapping()[event.level.upper()])
        elif isinstance(event, Progress):
            self.show(event.done / event.total, describe(event))
        elif isinstance(event, CheckStarted):
            self.show(event.fraction_done, event.name)

    @property
    def has_shown(self) -> bool:
        return self._artifact is not None

    def show(self, fraction: float, text: str) -> None:
        self._bar.update(self._line, completed=fraction, total=1, description=text)
        now = time.monotonic()
        tenth = int(fraction * 10)
        if tenth > self._logged_tenth or now - self._logged_at >= _LOG_SECONDS:
            self._logged_at = now
            self._logged_tenth = tenth
            log(f"{self.title}: {text}", bar_shows_it=True)
        if fraction == 1 or now - self._published_at >= _ARTIFACT_SECONDS:
            self._publish(round(100 * fraction, 1), text)
            self._published_at = time.monotonic()

    def _publish(self, percent: float, description: str) -> None:
        try:
            if self._artifact is None:
                self._artifact = cast(UUID, create_progress_artifact(percent, f"progress-{self.title}", description))
            else:
                update_progress_artifact(self._artifact, percent, description)
        except httpx.HTTPError as error:  # paid work goes on while the API is away
            log(f"The progress artifact could not be updated: {error}", logging.WARNING)


@contextmanager
def showing_progress(title: str) -> Iterator[None]:
    """Show the progress of work that is done in this process, if it reports any."""
    with Monitor(title) as monitor, hearing_progress(monitor.show):
        yield
        if monitor.has_shown:
            monitor.show(1, "done")


@dataclass(frozen=True)
class TrialContext:
    """Of work that runs in a thread beside other work: a sweep's trial, or a submitted step."""

    label: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    """For the engine, if it runs on this machine."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Signals reach only the main thread, which passes them on by this."""

    @property
    def reason_to_stop(self) -> Cancelled | None:
        return Cancelled("The run above it was stopped. Run that again to resume.") if self.stop.is_set() else None


trial_context: ContextVar[TrialContext] = ContextVar("trial_context", default=TrialContext())  # noqa: B039  # never stopped, and never changed
