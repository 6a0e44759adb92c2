"""How work on the coordinator's own CPU, such as fitting a baseline, says how far it has got."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Self

Listener = Callable[[float, str], None]
"""It ends the work by raising."""

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("progress_listeners", default=())


@contextmanager
def hearing_progress(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def tell_progress(fraction: float, doing: str) -> None:
    for listener in _listeners.get():
        listener(fraction, doing)


class HeadStart:
    """Work whose result is cached, begun early in a thread. If it fails, whoever needs the result meets the error."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._latest: tuple[float, str] | None = None
        self._is_wanted = True

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_wanted = False

    def _listen(self, fraction: float, doing: str) -> None:
        if not self._is_wanted:
            raise InterruptedError
        self._latest = fraction, doing

    def _run(self) -> None:
        with hearing_progress(self._listen), suppress(Exception):
            self._work()

    def wait(self) -> None:
        """Pass its progress on until it has ended."""
        while True:
            if self._latest:
                tell_progress(*self._latest)
            self._thread.join(0.5)
            if not self._thread.is_alive():
                return
