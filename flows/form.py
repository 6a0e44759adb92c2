"""Turning a function of a parameter model into a flow with flat parameters, as `--param` and the UI need."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from prefect import Flow
from prefect.client.schemas.objects import State
from prefect.states import Cancelled, Failed
from pydantic import Field

from prefect_finetune import errors
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.flows.coordinator import Request
from prefect_finetune.flows.pipeline import carry_out
from prefect_finetune.flows.presets import with_preset
from prefect_finetune.spec.fields import Group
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

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return self.form.parse(with_preset(self.deployment, self.form, parameters)).model_dump()


def _signature(form: type[Group]) -> inspect.Signature:
    return inspect.Signature(
        [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.is_required() else field.default,
                annotation=Annotated[field.annotation, *field.metadata, Field(description=field.description)],
            )
            for name, field in form.model_fields.items()
        ]
    )


def ending_in_a_state(
    body: Callable[[FinetuneStore], dict[str, Any]], store: FinetuneStore | None = None
) -> State[Any]:
    try:
        with in_working_folder(), present((store := store or FinetuneStore.current()).opened):
            result = body(store)
            return completed(result, store, "Completed" if result.get("complete", True) else "Incomplete")
    except errors.Cancelled as error:
        return Cancelled(message=str(error), data=error)
    except errors.FinetuneError as error:
        return Failed(message=str(error), data=error)


def _flow(name: str, form: type[G], named_as: Callable[..., Any], body: Body[G, dict[str, Any]]) -> FormFlow:
    def run(**values: Any) -> State[Any]:
        return ending_in_a_state(lambda store: body(form.parse(values), store))

    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(run, attribute, getattr(named_as, attribute))
    run.__signature__ = _signature(form)  # type: ignore[attr-defined]
    flow = FormFlow(run, name=name, persist_result=False, result_serializer="json")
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
