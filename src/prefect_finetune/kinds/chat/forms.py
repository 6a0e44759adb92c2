"""The form of finetune/instruct."""


# mypy: disable-error-code=misc

from typing import Any, ClassVar

from pydantic import Field, model_validator

from prefect_finetune.kinds.chat import Thinking
from prefect_finetune.spec.forms import FinetuneParameters
from prefect_finetune.spec.parameters import Answering, Epochs, LoraRank, MaxLength, Model
from prefect_finetune.spec.reading import ExamplesSource


class InstructParameters(Answering, Thinking, FinetuneParameters, ExamplesSource):
    """Teach a causal language model to answer instructions or conversations, and compare it with its base."""

    reads = "instruct"
    lora_lr: ClassVar[float] = 2e-4
    full_lr: ClassVar[float] = 2e-5
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    epochs: Epochs = 1
    lr: float | None = Field(  # type: ignore[assignment]
        None,
        gt=0,
        description="The learning rate rises to this value. The default is 2e-4 for LoRA, and 2e-5 for all weights.",
    )
    max_length: MaxLength = None
    lora_rank: LoraRank = 16

    @model_validator(mode="before")
    @classmethod
    def _lr_suits_the_method(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("lr") is None:
            return values | {"lr": cls.full_lr if values.get("lora_rank") in (0, "0") else cls.lora_lr}
        return values
