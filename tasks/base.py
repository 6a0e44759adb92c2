"""What all tasks share: a JSON result in the store, and failures of one line."""

import functools
import inspect
import logging
import tempfile
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import Pause, TerminationSignal
from prefect.results import ResultStore
from prefect.states import Cancelled, Completed

from prefect_finetune import errors
from prefect_finetune.blocks.store import PLAIN_JSON, FinetuneStore
from prefect_finetune.errors import FinetuneError, naming_full_disks
from prefect_finetune.report.progress import log
from prefect_finetune.spec.references import Reference

P = ParamSpec("P")
R = TypeVar("R")
STOPS = (KeyboardInterrupt, TerminationSignal, Pause)
"""How Ctrl-C, a cancel and a suspension arrive. Prefect would show a task that they end as Crashed."""


def describe_stop(stop: BaseException) -> str:
    return " ".join(
        [f"The run was {'suspended' if isinstance(stop, Pause) else 'stopped'}.", *getattr(stop, "__notes__", ())]
    )


def completed(value: Any, store: FinetuneStore, name: str = "Completed", message: str | None = None) -> State[Any]:
    """A final state whose result is in the store. Which store is known only once a run has started."""
    results = ResultStore(result_storage=store, serializer=PLAIN_JSON)
    record = results.create_result_record(value)
    results.persist_result_record(record)
    return Completed(name=name, message=message, data=record)


def naming_full_tmpdir() -> Any:
    return naming_full_disks(f"the temporary folder, {tempfile.gettempdir()} (TMPDIR moves it)")


class _Stopped(Exception):
    """A stop on its way past Prefect to the task's caller. Raised in a state's stead, it would end Prefect's loop."""

    def __init__(self, stop: BaseException) -> None:
        super().__init__(describe_stop(stop))
        self.stop = stop


class Step(Task[P, R]):
    """A task that ends in a state of its own making, and still gives its caller the value."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if not isinstance(result, State) or kwargs.get("return_state"):
            return result
        try:
            return result.result()
        except _Stopped as stopped:
            raise stopped.stop from None


def step(name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Make a task of a function that takes `store` or `run`, and returns a small value.

    Prefect's own cache stays off: its records outlive the artifacts they describe, and reading one back
    could unpickle it. The store's manifests decide, and a hit shows as Prefect's Cached state.
    """

    def decorate(function: Callable[P, R]) -> Task[P, R]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Any:
            hide_tracebacks()
            arguments = inspect.signature(function).bind(*args, **kwargs).arguments
            store = arguments["store"] if "store" in arguments else arguments["run"].store
            try:
                with naming_full_tmpdir():
                    value = function(*args, **kwargs)
            except (*STOPS, errors.Cancelled) as stop:
                log(describe_stop(stop))
                return Cancelled(message=describe_stop(stop), data=_Stopped(stop))
            return completed(value, store, "Cached" if isinstance(value, Reference) and value.cached else "Completed")

        return Step(
            run, name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False, result_serializer="json"
        )

    return decorate


def _calmly(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, FinetuneError):
        record.msg = "%s"
        record.args = (error,)
        record.exc_info = None
    is_cancel = isinstance(error, errors.Cancelled) or record.getMessage().startswith("Finished in state Cancelled")
    if is_cancel and record.levelno == logging.ERROR:
        record.levelno = logging.INFO
        record.levelname = "INFO"
    return True


def hide_tracebacks() -> None:
    """Have Prefect log our errors as their one line, and a cancel as no error."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_calmly)
