"""Turning a function of a parameter model into a flow with flat parameters, as `--param` and the UI need."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from prefect import Flow
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed
from prefect.utilities.callables import ParameterSchema, parameter_schema

from prefect_finetune import errors
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.coordinator.liveness import announce_failure, sending_heartbeats
from prefect_finetune.coordinator.presets import with_preset
from prefect_finetune.coordinator.signature import signature_of
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import redacted_json
from prefect_finetune.launch.forks import forking_engines
from prefect_finetune.nodes.cancels import heeding_cancels
from prefect_finetune.report.plan import publish_plan
from prefect_finetune.report.result import Result, RunResult
from prefect_finetune.run import ModelRun
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.parameters import Prompting
from prefect_finetune.spec.run_names import descriptive_name
from prefect_finetune.store.live_runs import mark_live
from prefect_finetune.tasks import check
from prefect_finetune.tasks.base import completed, describe_stop, hide_tracebacks, naming_full_tmpdir

G = TypeVar("G", bound=Group)
R = TypeVar("R", bound=ModelRun)


class FormFlow(Flow[..., Any]):
    form: type[Group]
    deployment: str
    result_type: type[Result] = RunResult
    plan: Callable[[Any, FinetuneStore], dict[str, Any]] | None = None
    """What the `plan` command shows for these parameters."""

    @property
    def parameters(self) -> ParameterSchema:
        """Made when it is asked for: no run needs it, and making them all would add half a second to each."""
        return parameter_schema(self.fn)

    @parameters.setter
    def parameters(self, _: ParameterSchema) -> None:
        pass

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        hide_tracebacks()
        values = {name: _as_meant(name, value) for name, value in parameters.items()}
        return self.form.parse(with_preset(self.deployment, self.form, values)).model_dump()


def _as_meant(name: str, value: Any) -> Any:
    """Enter puts a newline into a form's box. Only what a model is to read keeps one."""
    if isinstance(value, list):
        return [_as_meant(name, item) for item in value]
    is_typed = isinstance(value, str) and value.strip() and name not in Prompting.model_fields
    return value.rstrip("\r\n") if is_typed else value


def _run_name() -> str:
    return descriptive_name(str(flow_run.name), flow_run.parameters)


def final_state(body: Callable[[FinetuneStore], dict[str, Any]], store: FinetuneStore | None = None) -> State[Any]:
    hide_tracebacks()
    try:
        store = store or FinetuneStore.current()
        with sending_heartbeats(), heeding_cancels(), naming_full_tmpdir(), mark_live(store.opened), forking_engines():
            result = redacted_json(body(store))
            name = "Completed" if result.get("complete", True) else "Incomplete"
            return completed(result, store, name, result.get("headline"))
    except KeyboardInterrupt as stop:
        return Cancelled(message=describe_stop(stop), data=errors.Interrupted.by_the_user())
    except errors.Cancelled as error:
        return Cancelled(message=str(error), data=error)
    except errors.FinetuneError as error:
        return Failed(message=str(error), data=error)


def form_flow(
    deployment: str, form: type[G], body: Callable[[G, FinetuneStore], Result], module: str | None = None
) -> FormFlow:
    """Make the flow of a deployment. It must be assigned in `module`, or the body's, to the deployment's own name."""

    def run(**values: Any) -> State[Any]:
        return final_state(lambda store: body(form.parse(values), store).as_json())

    name, _, own_name = deployment.partition("/")
    run.__name__ = run.__qualname__ = own_name
    run.__module__ = module or body.__module__
    run.__doc__ = form.__doc__
    flow = FormFlow(run, name=name, flow_run_name=_run_name, persist_result=False, result_serializer="json")
    run.__signature__ = signature_of(form)  # type: ignore[attr-defined]
    flow.on_failure(announce_failure)
    flow.on_crashed(announce_failure)
    flow.form = form
    flow.deployment = deployment
    return flow


def planned_flow(
    deployment: str, form: type[G], prepare: Callable[[G, FinetuneStore], R], finish: Callable[[R], Result]
) -> FormFlow:
    """Make a flow of two halves, so that `plan` can stop after the first and check what it gives."""

    def plan(p: G, store: FinetuneStore) -> dict[str, Any]:
        made = check(prepare(p, store))
        publish_plan(made, with_offers=True)
        return made.model_dump()

    flow = form_flow(deployment, form, lambda p, store: finish(prepare(p, store)), prepare.__module__)
    flow.plan = plan
    return flow


def run_as_flow(name: str, body: Callable[[FinetuneStore], dict[str, Any]]) -> dict[str, Any]:
    """Run a command's work as a flow that has no deployment."""

    def run() -> State[Any]:
        return final_state(body)

    state = Flow(run, name=name, persist_result=False, result_serializer="json")(return_state=True)
    return cast("dict[str, Any]", state.result())


def plan(planned: FormFlow, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return a deployment's plan, with nothing trained and nothing rented."""
    make = planned.plan
    if make is None:
        raise InputError(f"{planned.name} trains nothing and rents nothing, so it has no plan. Just run it.")
    return run_as_flow("plan", lambda store: make(planned.form.parse(parameters), store))
