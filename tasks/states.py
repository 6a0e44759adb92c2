"""How tasks and flows end: a JSON result in the store, or a failure of one line."""

import functools
import inspect
import logging
import tempfile
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.results import ResultStore
from prefect.states import Completed

from prefect_finetune.blocks.store import PLAIN_JSON, FinetuneStore
from prefect_finetune.errors import FinetuneError, naming_full_disks

P = ParamSpec("P")
R = TypeVar("R")


def completed(value: Any, store: FinetuneStore, name: str = "Completed", message: str | None = None) -> State[Any]:
    """A final state whose result is in the store. Which store is known only once a run has started."""
    results = ResultStore(result_storage=store, serializer=PLAIN_JSON)
    record = results.create_result_record(value)
    results.persist_result_record(record)
    return Completed(name=name, message=message, data=record)


def in_working_folder() -> Any:
    return naming_full_disks(f"the temporary folder, {tempfile.gettempdir()} (TMPDIR moves it)")


class Step(Task[P, R]):
    """A task that ends in a state of its own making, and still gives its caller the value."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        return result.result() if isinstance(result, State) and not kwargs.get("return_state") else result


def step(name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Make a task of a function that takes `store` and returns a reference.

    Prefect's own cache stays off: its records outlive the artifacts they describe, and reading one back
    could unpickle it. The store's manifests decide, and a hit shows as Prefect's Cached state.
    """

    def decorate(function: Callable[P, R]) -> Task[P, R]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Any:
            store = inspect.signature(function).bind(*args, **kwargs).arguments["store"]
            with in_working_folder():
                value = function(*args, **kwargs)
            return completed(value, store, "Cached" if getattr(value, "cached", False) else "Completed")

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
