"""Distillation, as the rest of the package sees it. Its models answer prompts as any language model does."""

from typing import ClassVar

from pydantic import Field

from prefect_finetune.kinds.chat.advice import chat_rules
from prefect_finetune.kinds.chat.prompts import PromptKind, PromptParameters, prompt_reader
from prefect_finetune.spec.extras import TEACHER
from prefect_finetune.spec.fields import Text
from prefect_finetune.spec.parameters import Answering, Model


class DistillParameters(PromptParameters, Answering):
    """Teach a causal language model to answer prompts as a teacher does, from the teacher's view of its own answers."""

    reads = "distill"
    lora_lr = 5e-4
    model: Model = "HuggingFaceTB/SmolLM2-135M"
    teacher: Text = Field(description=TEACHER)
    lr: float | None = Field(  # type: ignore[assignment]
        None,
        gt=0,
        description="The learning rate rises to this value. The default is 5e-4 for LoRA, and 2e-5 for all weights.",
    )


class DistillKind(PromptKind):
    forms: ClassVar = {"distill": DistillParameters}
    reader = prompt_reader("distill", "kl")
    rules = chat_rules(DistillParameters.lora_lr)
    holds = "prompts for a teacher"
    judged_by = "teacher"
    curve_metric = "kl"
