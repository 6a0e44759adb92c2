"""A sweep's form, and the trials that it stands for."""

import itertools
import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import parse_value
from prefect_finetune.kinds import training_forms
from prefect_finetune.spec.fields import Group, Listed, Text
from prefect_finetune.spec.forms import FinetuneParameters
from prefect_finetune.spec.outcome import Outcome, Promotion
from prefect_finetune.spec.parameters import ModelChoice, Preset, Recipe, Sampling
from prefect_finetune.spec.reading import DataSource, GlueTask

_IN_A_KEY = [name for group in (Recipe, ModelChoice, Sampling, DataSource) for name in group.model_fields]
_IN_A_KEY += ["teacher", "replay_fraction"]
_MOST_TRIALS = 1000
_FORMS = training_forms()


def _grid(value: Any) -> Any:
    if isinstance(value, str):
        axes = {}
        for axis in value.split():
            name, _, texts = axis.partition("=")
            if not (name and texts) or name in axes:
                raise ValueError("write each parameter once, as in 'lr=1e-5,3e-5 epochs=2,3', or give JSON")
            axes[name] = [parse_value(text) for text in texts.split(",")]
        return axes
    if isinstance(value, dict):
        return {name: each if isinstance(each, list) else [each] for name, each in value.items()}
    return value


class Sweep(Group):
    deployment: Literal[*_FORMS] = Field(  # type: ignore[valid-type]
        "glue", description="Each trial is a run of this deployment, with its defaults for whatever you leave empty."
    )
    grid: Annotated[dict[str, list[Any]], BeforeValidator(_grid)] | None = Field(
        None,
        description='Try every combination of these values, as in {"lr": [1e-5, 3e-5]}. On a command line you can '
        "write lr=1e-5,3e-5.",
    )
    seeds: Annotated[list[int], Listed] | None = Field(
        None, description="Run each combination with each of these seeds."
    )
    tasks: Annotated[list[GlueTask], Listed] | None = Field(
        None, description="Run each combination on each of these GLUE tasks. Every task is ranked by itself."
    )
    metric: Text | None = Field(
        None, description="Rank the trials by this metric. The default is the task's main metric."
    )
    search: Literal["grid", "halving"] = Field(
        "grid",
        description="With halving, the trials pause up to three times, and only the better half goes on each time.",
    )
    concurrency: int = Field(1, ge=1, le=64, description="Run at most this many trials at once.")
    max_cost: float | None = Field(
        None, gt=0, description="Stop once the estimated cost of all trials together reaches this many dollars."
    )


class SweepParameters(Preset, Outcome, Sweep):
    @property
    def shared(self) -> dict[str, Any]:
        return self.model_dump(exclude=set(SweepParameters.model_fields), exclude_none=True)

    @property
    def axes(self) -> dict[str, list[Any]]:
        axes = dict(self.grid or {})
        for name, values in (("task", self.tasks), ("seed", self.seeds)):
            if values is None:
                continue
            if name in axes:
                raise InputError(f"{name}s: the grid has {name} too. Give it once.")
            axes[name] = list(values)
        # The seed comes first, so that a sweep that is cut short has tried every recipe.
        return dict(sorted(axes.items(), key=lambda axis: axis[0] != "seed"))

    @property
    def has_several_bases(self) -> bool:
        return any(len(self.axes.get(name, ())) > 1 for name in ("model", "revision"))

    @model_validator(mode="after")
    def _makes_trials(self) -> Self:
        form = _FORMS[self.deployment]
        axes = self.axes
        allowed = [name for name in _IN_A_KEY if name in form.model_fields]
        if not axes:
            raise InputError("grid: there is nothing to sweep over. Set grid, seeds or tasks.")
        if foreign := {*self.shared, *axes} & (SHARED.keys() - form.model_fields.keys()):
            raise InputError(f"{min(foreign)}: finetune/{self.deployment} has no such parameter. Check deployment.")
        count = math.prod(max(1, len(values)) for values in axes.values())
        if count > _MOST_TRIALS:  # before the values are compared, which takes the square of their number
            raise InputError(f"grid: it makes {count:,} trials, and a sweep takes {_MOST_TRIALS:,}. Split it.")
        for name, values in axes.items():
            if name not in allowed:
                raise InputError(f'grid: "{name}" is not a parameter that changes a model. {suggest(name, allowed)}')
            if name in self.shared:
                raise InputError(f"{name}: it is both set and swept. Leave one out.")
            if not values or any(value in values[:index] for index, value in enumerate(values)):
                raise InputError(f"grid: {name} needs at least one value, and each only once.")
        self.trials()
        return self

    def trials(self) -> list[tuple[dict[str, Any], FinetuneParameters]]:
        """Return, for each trial, the values that it varies and all its parameters."""
        common = self.shared | {"refresh": self.refresh, "max_cost": self.max_cost}
        axes = self.axes
        combinations = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
        return [(values, _FORMS[self.deployment].parse(common | values)) for values in combinations]


_OWN = {*SweepParameters.model_fields, *Promotion.model_fields, "confirm"}
SHARED: dict[str, Any] = {
    name: (field.rebuild_annotation() | None, Field(None, description=field.description))
    for form in (*_FORMS.values(), _FORMS["text"])  # the last one's descriptions stay
    for name, field in form.model_fields.items()
    if name not in _OWN
}
"""The parameters that a sweep hands to every trial."""
SweepForm: type[SweepParameters] = create_model(
    "SweepForm",
    __doc__="Fine-tune every combination of some parameters, seeds or GLUE tasks, and rank them.",
    __base__=SweepParameters,
    **SHARED,
)
