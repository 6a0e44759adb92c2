"""Learning from rewards, as the rest of the package sees it. Its models answer prompts as any language model does."""

from typing import ClassVar

from pydantic import Field

from prefect_finetune.kinds.chat.advice import chat_rules
from prefect_finetune.kinds.chat.prompts import PromptKind, PromptParameters, prompt_reader
from prefect_finetune.spec.extras import REWARDS, RewardNames
from prefect_finetune.spec.parameters import Scoring
from prefect_finetune.spec.references import DatasetInfo


class GrpoParameters(PromptParameters):
    """Teach a causal language model to earn higher rewards, from its own answers to prompts, by GRPO."""

    reads = "grpo"
    lora_lr = 1e-4
    full_lr = 2e-6
    rewards: RewardNames = Field(description=REWARDS)
    samples: int = Field(8, ge=2, le=1024, description="The model writes this many answers to each prompt of a step.")
    temperature: float = Field(1, gt=0, description="It samples them at this temperature.")
    batch_size: int = Field(8, ge=1, description="Each step takes this many prompts, over all GPUs together.")
    lr: float | None = Field(
        None,
        gt=0,
        description="The learning rate rises to this value. The default is 1e-4 for LoRA, and 2e-6 for all weights.",
    )


class GrpoKind(PromptKind):
    forms: ClassVar = {"grpo": GrpoParameters}
    reader = prompt_reader("grpo", "reward")
    rules = chat_rules(GrpoParameters.lora_lr)
    holds = "prompts for rewards"
    judged_by = "rewards"
    curve_metric = None
    full_lr = 5e-6

    def require_metric(self, metric: str, scoring: Scoring, info: DatasetInfo) -> None:
        """Every row is answered."""

    def _scored_answers(self, scoring: Scoring, info: DatasetInfo) -> int:
        return 0  # the workload counts them
