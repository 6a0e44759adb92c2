"""The record with which a kind of training is registered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from prefect_finetune.spec.fields import Group

if TYPE_CHECKING:
    from prefect_finetune.engine.running import EngineParts
    from prefect_finetune.kinds.base import Kind


KindClass: TypeAlias = "type[Kind]"
Engine: TypeAlias = "EngineParts"


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Every process loads these, so each names its two heavy parts by a function that imports them."""

    task: str
    """What its datasets record, and the name of its deployment."""
    variants: tuple[str, ...] = ()
    """The values of the parameter `kind` that choose it, if those are not its task."""
    fixed_tasks: tuple[str, ...] = ()
    """Published tasks with a schema of their own, whose names its datasets may record."""
    scored_beside_base: bool = False
    """Whether scoring a model takes its base too, which is then kept in the store."""

    load_kind: Callable[[], KindClass]
    """Its forms, layouts, advice, metrics, report and serving code. They need the file readers, and no torch."""
    load_engine: Callable[[], Engine]
    """How its models are opened, trained, scored and run. Only the engine may call this, since it loads torch."""

    reading: type[Group] | None = None
    """Its own parameters of `Reading`. Data for which one of them is set is read as this kind."""
    prompting: type[Group] | None = None
    """Those of `Prompting`, which apply in training, in scoring and in predicting."""
    recipe: type[Group] | None = None
    """Its others of `Recipe`. Each must be unset by default, or it would change every model's key."""
    predicting: type[Group] | None = None
    """Its others of `Predicting`, likewise."""
