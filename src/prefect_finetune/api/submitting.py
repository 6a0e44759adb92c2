"""What lets a step be submitted and mapped, as a Prefect task is."""

import threading
from collections.abc import Callable, Iterable
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

from prefect import Task, unmapped
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext, TaskRunContext
from prefect.futures import PrefectFuture, PrefectFutureList

from prefect_finetune.errors import InputError
from prefect_finetune.report.progress import TrialContext, trial_context

P = ParamSpec("P")
R = TypeVar("R")


class Submittable(Generic[P, R]):
    """Called, it runs in the flow itself, where it can pause for a person. Submitted, it is a task run of its own."""

    def __init__(self, function: Callable[P, R]) -> None:
        update_wrapper(self, function)
        self._function = function

        def submitted(arguments: list[Any], keywords: dict[str, Any]) -> R:
            trial_context.set(TrialContext(label=function.__name__, stop=_stop_of_this_task()))
            return function(*arguments, **keywords)

        name = function.__name__
        self._task = Task(
            submitted, name=f"{name} step", task_run_name=name, cache_policy=NO_CACHE, persist_result=False
        )

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        return self._function(*map(_resolved, arguments), **{name: _resolved(each) for name, each in keywords.items()})

    def submit(self, *arguments: Any, wait_for: Iterable[Any] | None = None, **keywords: Any) -> PrefectFuture[R]:
        """Start the step in the flow's task runner. An argument may be the future of another."""
        return self._task.submit(list(arguments), keywords, wait_for=wait_for)  # type: ignore[call-overload,no-any-return]

    def map(self, *arguments: Any, **keywords: Any) -> PrefectFutureList[R]:
        """Submit the step once for each item of the arguments that are lists. The others are the same for all."""
        lengths = {len(each) for each in (*arguments, *keywords.values()) if isinstance(each, list)}
        if len(lengths) != 1:
            raise InputError("map: give at least one list, and lists of one length.")
        return PrefectFutureList(  # type: ignore[abstract]
            self.submit(
                *(_item(each, place) for each in arguments),
                **{name: _item(each, place) for name, each in keywords.items()},
            )
            for place in range(lengths.pop())
        )


def _stop_of_this_task() -> threading.Event:
    """Prefect's thread pool sets this when its flow ends early. Signals reach only the main thread."""
    flow = FlowRunContext.get()
    task = TaskRunContext.get()
    stops = getattr(flow and flow.task_runner, "_cancel_events", {})
    return stops.get(task and task.task_run.id) or threading.Event()


def _resolved(argument: Any) -> Any:
    return argument.result() if isinstance(argument, PrefectFuture) else argument


def _item(argument: Any, place: int) -> Any:
    if isinstance(argument, unmapped):
        return argument.value
    return argument[place] if isinstance(argument, list) else argument
