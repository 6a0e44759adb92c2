"""What all tasks share: a JSON result in the store, failures of one line, and doing a piece of work once."""

import functools
import inspect
import logging
import tempfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import TerminationSignal
from prefect.results import ResultStore
from prefect.states import Cancelled, Completed

from prefect_finetune.blocks.store import PLAIN_JSON, FinetuneStore
from prefect_finetune.errors import FinetuneError, naming_full_disks
from prefect_finetune.keys import candidates
from prefect_finetune.report.progress import log
from prefect_finetune.spec.jobs import Execution, Key
from prefect_finetune.spec.references import Reference
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import find_cached

P = ParamSpec("P")
R = TypeVar("R")
STOPS = (KeyboardInterrupt, TerminationSignal)
"""How Ctrl-C and a cancel arrive. Prefect would show a task that they end as Crashed."""
_stops: list[BaseException] = []
"""One on its way past Prefect to the task's caller. As a state's data, it would end Prefect's own event loop."""


def describe_stop(stop: BaseException) -> str:
    return " ".join(["The run was stopped.", *getattr(stop, "__notes__", ())])


def completed(value: Any, store: FinetuneStore, name: str = "Completed", message: str | None = None) -> State[Any]:
    """A final state whose result is in the store. Which store is known only once a run has started."""
    results = ResultStore(result_storage=store, serializer=PLAIN_JSON)
    record = results.create_result_record(value)
    results.persist_result_record(record)
    return Completed(name=name, message=message, data=record)


def naming_full_tmpdir() -> Any:
    return naming_full_disks(f"the temporary folder, {tempfile.gettempdir()} (TMPDIR moves it)")


class Step(Task[P, R]):
    """A task that ends in a state of its own making, and still gives its caller the value."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if isinstance(result, State) and result.is_cancelled():
            raise _stops.pop()
        return result.result() if isinstance(result, State) and not kwargs.get("return_state") else result


def step(name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Make a task of a function that takes `store` or `run`, and returns a small value.

    Prefect's own cache stays off: its records outlive the artifacts they describe, and reading one back
    could unpickle it. The store's manifests decide, and a hit shows as Prefect's Cached state.
    """

    def decorate(function: Callable[P, R]) -> Task[P, R]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Any:
            arguments = inspect.signature(function).bind(*args, **kwargs).arguments
            store = arguments["store"] if "store" in arguments else arguments["run"].store
            try:
                with naming_full_tmpdir():
                    value = function(*args, **kwargs)
            except STOPS as stop:
                log(message := describe_stop(stop))
                _stops.append(stop)
                return Cancelled(message=message)
            return completed(value, store, "Cached" if isinstance(value, Reference) and value.cached else "Completed")

        return Step(
            run, name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False, result_serializer="json"
        )

    return decorate


def _without_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], FinetuneError):
        record.msg, record.args, record.exc_info = "%s", (record.exc_info[1],), None
    return True


for _logger in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger).addFilter(_without_traceback)


def key_lock(store: Store, key: Key) -> AbstractContextManager[threading.Event]:
    waiting = f"{key.stage}: another run is doing the same work, so this one waits for it."
    return store.backend.lock(key.digest, lambda: log(waiting))


def find_or_make(
    store: Store,
    key: Key,
    make: Callable[[Key, threading.Event], Artifact],
    explain_hit: Callable[[Artifact], str],
    execution: Execution,
) -> tuple[Artifact, bool]:
    """The key's artifact, and whether it was cached.

    `make` runs under the key's lock. It gets the key to point and an event that is set if the lock is lost.
    """
    found = find_cached(store, key, execution)
    if found.artifact is None:
        own = candidates(key, execution.rehearsal)[0]
        with key_lock(store, own) as lost:
            found = find_cached(store, key, execution)
            if found.artifact is None:
                log(f"{key.stage}: cache miss: {found.reason}.")
                return make(own, lost), False
    if found.made_by(execution):
        log(f"{key.stage}: this run has finished it already.")
        return found.artifact, False
    log(f"{key.stage}: cache hit: {explain_hit(found.artifact)}")
    return found.artifact, True
