"""Turning a function of a parameter model into a flow with flat parameters, as `--param` and the UI need."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from prefect import Flow
from prefect.client.schemas.objects import State
from prefect.states import Failed
from pydantic import Field

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import FinetuneError
from prefect_finetune.spec.fields import Group
from prefect_finetune.tasks.states import completed, in_working_folder

G = TypeVar("G", bound=Group)


class FormFlow(Flow[..., Any]):
    form: type[Group]

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return self.form.parse(parameters).model_dump()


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


def form_flow(name: str, form: type[G]) -> Callable[[Callable[[G, FinetuneStore], dict[str, Any]]], FormFlow]:
    def decorate(body: Callable[[G, FinetuneStore], dict[str, Any]]) -> FormFlow:
        def run(**values: Any) -> State[Any]:
            try:
                with in_working_folder():
                    store = FinetuneStore.current()
                    return completed(body(form.parse(values), store), store)
            except FinetuneError as error:
                return Failed(message=str(error), data=error)

        for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(run, attribute, getattr(body, attribute))
        run.__signature__ = _signature(form)  # type: ignore[attr-defined]
        flow = FormFlow(run, name=name, persist_result=False, result_serializer="json")
        flow.form = form
        return flow

    return decorate
