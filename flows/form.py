"""Turning a function of a parameter model into a flow with flat parameters, as `--param` and the UI need."""

from collections.abc import Callable
from typing import Any, TypeVar

from prefect import Flow
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed
from prefect.utilities.callables import ParameterSchema, parameter_schema

from prefect_finetune import errors
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.flows.coordinator import Request
from prefect_finetune.flows.pipeline import carry_out
from prefect_finetune.flows.presets import with_preset
from prefect_finetune.flows.signature import signature_of
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.names import telling_name
from prefect_finetune.store.presence import present
from prefect_finetune.tasks.promote import announce_failure
from prefect_finetune.tasks.states import completed, in_working_folder

G = TypeVar("G", bound=Group)
R = TypeVar("R")
Body = Callable[[G, FinetuneStore], R]


class FormFlow(Flow[..., Any]):
    form: type[Group]
    deployment: str
    request: Body[Any, Request] | None = None
    plan: Body[Any, dict[str, Any]] | None = None
    """For a flow that is not one request."""

    @property
    def parameters(self) -> ParameterSchema:
        """Made when it is asked for: no run needs it, and making them all would add half a second to each."""
        return parameter_schema(self.fn)

    @parameters.setter
    def parameters(self, _: ParameterSchema) -> None:
        pass

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return self.form.parse(with_preset(self.deployment, self.form, parameters)).model_dump()


def _run_name() -> str:
    return telling_name(str(flow_run.name), flow_run.parameters)


def ending_in_a_state(
    body: Callable[[FinetuneStore], dict[str, Any]], store: FinetuneStore | None = None
) -> State[Any]:
    try:
        with in_working_folder(), present((store := store or FinetuneStore.current()).opened):
            result = body(store)
            name = "Completed" if result.get("complete", True) else "Incomplete"
            return completed(result, store, name, result.get("headline"))
    except errors.Cancelled as error:
        return Cancelled(message=str(error), data=error)
    except errors.FinetuneError as error:
        return Failed(message=str(error), data=error)


def _flow(name: str, form: type[G], named_as: Callable[..., Any], body: Body[G, dict[str, Any]]) -> FormFlow:
    def run(**values: Any) -> State[Any]:
        return ending_in_a_state(lambda store: body(form.parse(values), store))

    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(run, attribute, getattr(named_as, attribute))
    flow = FormFlow(run, name=name, flow_run_name=_run_name, persist_result=False, result_serializer="json")
    run.__signature__ = signature_of(form)  # type: ignore[attr-defined]
    flow.on_failure(announce_failure)
    flow.on_crashed(announce_failure)
    flow.form, flow.deployment = form, f"{name}/{named_as.__name__}"
    return flow


def form_flow(name: str, form: type[G]) -> Callable[[Body[G, dict[str, Any]]], FormFlow]:
    return lambda body: _flow(name, form, body, body)


def order_flow(name: str, form: type[G]) -> Callable[[Body[G, Request]], FormFlow]:
    """A flow that carries out the request that its function makes. `plan` calls the same function."""

    def decorate(request: Body[G, Request]) -> FormFlow:
        flow = _flow(name, form, request, lambda p, store: carry_out(request(p, store), store))
        flow.request = request
        return flow

    return decorate
