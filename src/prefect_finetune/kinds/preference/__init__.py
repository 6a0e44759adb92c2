"""Pairs of a chosen and a rejected answer, which a language model learns to tell apart."""

from typing import Annotated

from pydantic import Field

from prefect_finetune.kinds.chat import Thinking
from prefect_finetune.kinds.parts import Engine, KindClass, Parts
from prefect_finetune.spec.fields import Group

USUAL_BETA = 0.1
Beta = Annotated[
    float | None,
    Field(
        gt=0, description="This is DPO's beta. A higher value keeps the model closer to the one that it starts from."
    ),
]


class Preference(Group):
    beta: Beta = None


def _kind() -> KindClass:
    from prefect_finetune.kinds.preference.kind import PreferenceKind

    return PreferenceKind


def _engine() -> Engine:
    from prefect_finetune.kinds.preference.engine.running import ENGINE

    return ENGINE


PARTS = Parts(
    task="preference",
    scored_beside_base=True,
    prompting=Thinking,
    recipe=Preference,
    load_kind=_kind,
    load_engine=_engine,
)
