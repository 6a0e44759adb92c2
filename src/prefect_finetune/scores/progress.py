"""How work on the coordinator's own CPU, such as fitting a baseline, says how far it has got."""

from collections.abc import Callable
from contextvars import ContextVar

progress_listener: ContextVar[Callable[[float, str], None] | None] = ContextVar("progress_listener", default=None)


def tell_progress(fraction: float, doing: str) -> None:
    if listener := progress_listener.get():
        listener(fraction, doing)
