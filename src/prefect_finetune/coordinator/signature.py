"""A form as a function's signature, from which Prefect draws it in the UI."""

from inspect import Parameter, Signature
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import Field
from pydantic.fields import FieldInfo

from prefect_finetune.spec.fields import Group

# What most runs set. The other fields follow, group by group.
_FIRST = [
    *("deployment", "grid", "seeds", "tasks", "task", "data", "model", "output", "gpus", "epochs", "lr", "tag"),
    *("promote", "max_cost", "target", "text_columns", "label_column", "batch_size", "max_length", "lora_rank"),
]


def _shown_type(field: FieldInfo) -> Any:
    """The UI draws `X | None` as two tabs. An empty box says the same, though a switch cannot."""
    if field.default is None and get_origin(field.annotation) in (Union, UnionType):
        (inner,) = (each for each in get_args(field.annotation) if each is not NoneType)
        if inner is not bool:
            return _without_none(inner)
    return field.annotation


def _shown_limits(metadata: list[Any]) -> list[Any]:
    """An empty list means unset, so the UI must not ask for an item."""
    return [each for each in metadata if not hasattr(each, "min_length")]


def _without_none(annotation: Any) -> Any:
    """A sweep's fields have the None of their own forms inside."""
    if get_origin(annotation) is not Annotated:
        return annotation
    inner, *metadata = get_args(annotation)
    return Annotated[_shown_type(FieldInfo(annotation=inner, default=None)), *_shown_limits(metadata), Field()]


def signature_of(form: type[Group]) -> Signature:
    fields = form.model_fields
    return Signature(
        [
            Parameter(
                name,
                Parameter.KEYWORD_ONLY,
                default=Parameter.empty if field.is_required() else field.default,
                annotation=Annotated[
                    _shown_type(field), *_shown_limits(field.metadata), Field(description=field.description)
                ],
            )
            for name, field in ({name: fields[name] for name in _FIRST if name in fields} | fields).items()
        ]
    )
