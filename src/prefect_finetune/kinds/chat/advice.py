"""The recipe that `finetune/auto` gives a language model."""

import math

from prefect_finetune.data.profile import Profile
from prefect_finetune.kinds.sizing import BATCH_SIZE, Allowance, BaseModel, model_choice, size_run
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
_FEWEST_STEPS, _MOST_EPOCHS = 100, 5


def advise(profile: Profile, allowance: Allowance, given: BaseModel | None, lr: float) -> list[Choice]:
    epoch = math.ceil(profile.rows / BATCH_SIZE)
    wanted = max(epoch, min(_FEWEST_STEPS, _MOST_EPOCHS * epoch))
    models = _FOR_A_GPU + _MULTILINGUAL if allowance.card else _MULTILINGUAL
    if profile.is_english:
        small = _FOR_TOOLS if "right_tool" in profile.info.metrics else _ENGLISH
        models = models + small if allowance.card else small
    # A row that is cut loses its answer, so time is saved on steps alone.
    model, sizes = size_run(profile, allowance, [given] if given else models, lambda _: wanted, shortest=2048)
    suits = "English" if profile.is_english else "text that is not English"
    return [
        *([] if given else [model_choice(model, suits, allowance)]),
        Choice(
            name="lora_rank", value=16, reason="LoRA needs far less memory, and forgets less of what the base knows."
        ),
        Choice(name="lr", value=lr, reason="It is the usual rate for LoRA in this kind of training."),
        *sizes,
    ]
