"""The recipe that `finetune/auto` gives a language model."""

from prefect_finetune.data.profile import Profile
from prefect_finetune.kinds.sizing import Allowance, BaseModel, RecipeRules
from prefect_finetune.spec.records import Choice

# The best of each list comes first. The output layer counts as active.
_FOR_A_GPU = [
    BaseModel("Qwen/Qwen2.5-7B-Instruct", 7620e6, 7070e6, 2048),
    BaseModel("Qwen/Qwen3-4B-Instruct-2507", 4020e6, 4020e6, 2048),
]
_MULTILINGUAL = [
    BaseModel("Qwen/Qwen2.5-1.5B-Instruct", 1540e6, 1540e6, 2048),
    BaseModel("Qwen/Qwen2.5-0.5B-Instruct", 494e6, 494e6, 2048),
]
_ENGLISH = [BaseModel("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, 135e6, 2048)]
_FOR_TOOLS = [BaseModel("HuggingFaceTB/SmolLM2-135M", 135e6, 135e6, 2048)]
"""It gets the plain chat template, since that of its instruct version has no tools."""


class _ChatRules(RecipeRules):
    def models(self, profile: Profile, allowance: Allowance) -> tuple[list[BaseModel], str]:
        large = _FOR_A_GPU + self.multilingual
        if not profile.is_english:
            return large if allowance.card else self.multilingual, "text that is not English"
        small = _FOR_TOOLS if "right_tool" in profile.info.metrics else self.english
        return large + small if allowance.card else small, "English"

    def method(self, model: BaseModel) -> list[Choice]:
        why_lora = "LoRA needs far less memory, and forgets less of what the base knows."
        return [
            Choice(name="lora_rank", value=16, reason=why_lora),
            Choice(name="lr", value=self.lr, reason="It is the usual rate for LoRA in this kind of training."),
        ]


def chat_rules(lora_lr: float) -> RecipeRules:
    """A row that is cut loses its answer, so time is saved on steps alone."""
    return _ChatRules(
        english=_ENGLISH, multilingual=_MULTILINGUAL, lr=lora_lr, fewest_steps=100, epochs=(1, 5), shortest=2048
    )
