"""Conversations, whose answers a language model learns to write."""

from pydantic import Field

from prefect_finetune.kinds.parts import Engine, KindClass, Parts
from prefect_finetune.spec.fields import Group


class Thinking(Group):
    enable_thinking: bool | None = Field(
        None,
        description="Let the model reason before it answers, if its chat template has that switch, as Qwen3's does. "
        "A trained model keeps the choice. The template decides unless you set it.",
    )


class OnPolicy(Group):
    """How a model writes the samples that it learns from."""

    samples: int | None = Field(None, ge=1, description="The model writes this many answers to each prompt of a step.")
    temperature: float | None = Field(None, gt=0, description="It samples them at this temperature.")
    max_new_tokens: int | None = Field(None, ge=1, description="An answer ends after this many tokens.")


def _kind() -> KindClass:
    from prefect_finetune.kinds.chat.kind import ChatKind

    return ChatKind


def _engine() -> Engine:
    from prefect_finetune.kinds.chat.engine.running import ENGINE

    return ENGINE


PARTS = Parts(task="instruct", scored_beside_base=True, prompting=Thinking, load_kind=_kind, load_engine=_engine)
