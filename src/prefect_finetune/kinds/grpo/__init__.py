"""Prompts, to which a language model learns to write the answers that earn the highest reward."""

from prefect_finetune.kinds.chat import OnPolicy, Thinking
from prefect_finetune.kinds.parts import Engine, KindClass, Parts


def _kind() -> KindClass:
    from prefect_finetune.kinds.grpo.kind import GrpoKind

    return GrpoKind


def _engine() -> Engine:
    from prefect_finetune.kinds.grpo.engine.running import ENGINE

    return ENGINE


PARTS = Parts(
    task="grpo", scored_beside_base=True, prompting=Thinking, recipe=OnPolicy, load_kind=_kind, load_engine=_engine
)
