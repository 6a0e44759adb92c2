"""Prompts, which a language model learns to answer as its teacher would."""

from prefect_finetune.kinds.chat import OnPolicy, Thinking
from prefect_finetune.kinds.parts import Engine, KindClass, Parts


def _kind() -> KindClass:
    from prefect_finetune.kinds.distill.kind import DistillKind

    return DistillKind


def _engine() -> Engine:
    from prefect_finetune.kinds.distill.engine.running import ENGINE

    return ENGINE


PARTS = Parts(
    task="distill", scored_beside_base=True, prompting=Thinking, recipe=OnPolicy, load_kind=_kind, load_engine=_engine
)
