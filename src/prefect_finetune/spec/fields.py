"""Field types for values typed on a command line, and one-line messages for those that do not fit."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from prefect_finetune.errors import InputError, suggest


def _text(value: Any) -> Any:
    # `--param` parses JSON, so a revision such as 1234567 arrives as a number.
    if isinstance(value, float):
        raise ValueError("""it was read as a number, which can lose digits. Quote it, as in '"1.10"'""")
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty. Give a value or leave the parameter out")
    return str(value) if type(value) is int else value


def _names(value: Any) -> Any:
    if type(value) is int:
        return [value]
    if isinstance(value, str):
        separator = r"\s*,\s*" if "," in value else r"\s+"
        return [name for name in re.split(separator, value.strip()) if name]
    return value


def seconds_in(duration: str) -> float:
    from pytimeparse2 import parse  # the self-test runs without it

    seconds = parse(duration) if duration[-1:].isalpha() else None
    if not isinstance(seconds, int | float) or seconds <= 0:
        raise ValueError("give a length of time with its unit, such as 45s, 90m, 1h30m or 3d")
    return float(seconds)


def _duration(value: Any) -> Any:
    seconds_in(str(value))
    return value


TAG_RULE = "a tag is up to 100 letters, digits, dots, dashes and underscores, such as v0.2 or production"


def is_tag(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name))


def _tag(name: str) -> str:
    name = name.removeprefix("@")
    if not is_tag(name):
        raise ValueError(TAG_RULE)
    return name


Duration = Annotated[str, BeforeValidator(_duration)]
Text = Annotated[str, BeforeValidator(_text)]
Tag = Annotated[Text, AfterValidator(_tag)]
Listed = BeforeValidator(_names)
Names = Annotated[list[Text], Listed]


def _is_emptied(value: Any) -> bool:
    return isinstance(value, list) and all(item in (None, "") for item in value)


GroupT = TypeVar("GroupT", bound="Group")


class Spec(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )


class Group(Spec):
    """Parameters that a person sets. A deployment's form is several groups side by side."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        for name, value in values.items():
            field = cls.model_fields.get(name)
            if isinstance(value, bool) and field is not None and field.annotation not in (bool, bool | None):
                raise ValueError(f"{name}: {json.dumps(value)} is not valid here. {field.description}")
        return values

    @model_validator(mode="before")
    @classmethod
    def _take_emptied_boxes_as_unset(cls, values: Any) -> Any:
        """The UI sends a list box that was emptied as [], and one whose items were emptied as [null] or [""]."""
        if not isinstance(values, Mapping):
            return values
        optional = {name for name, field in cls.model_fields.items() if field.default is None}
        required = {name for name, field in cls.model_fields.items() if field.is_required()}
        emptied = {name for name, value in values.items() if _is_emptied(value)}
        given = {name: value for name, value in values.items() if name not in emptied & required}
        return given | dict.fromkeys(emptied & optional)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(explain(error, cls)) from None

    def part(self, group: type[GroupT]) -> GroupT:
        """The values of one group. Fields that this form does not show take the group's defaults."""
        return group.model_validate(self.model_dump(include=set(group.model_fields)))


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    return " ".join(_explain(problem, model) for problem in error.errors())


def _explain(problem: ErrorDetails, model: type[BaseModel]) -> str:
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return reason
    name = str(problem["loc"][0])
    if len(problem["loc"]) > 1 and problem["type"] in ("extra_forbidden", "missing"):
        return f"{name}: {problem['loc'][-1]}: {reason.lower()}. {model.model_fields[name].description}"
    if problem["type"] == "extra_forbidden":
        return f'"{name}" is not a parameter of this deployment. {suggest(name, model.model_fields)}'
    if problem["type"] == "missing":
        return f"{name}: a value is required. {model.model_fields[name].description}"
    if isinstance(problem["input"], Mapping):  # not repeated, since it may hold a secret
        return f"{name}: {reason}."
    given = json.dumps(problem["input"], default=str, ensure_ascii=False)
    return f"{name}: {given} is not valid: {reason.replace('Input should', 'it should')}."
