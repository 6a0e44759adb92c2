"""The form of finetune/preference."""


# mypy: disable-error-code=misc

from pydantic import Field, field_validator

from prefect_finetune.kinds.chat.forms import InstructParameters
from prefect_finetune.kinds.preference import USUAL_BETA, Beta, Preference
from prefect_finetune.spec.fields import Text


class PreferenceParameters(Preference, InstructParameters):
    """Teach a causal language model to prefer the chosen answer of each pair to the rejected one, by DPO."""

    reads = "preference"
    lora_lr = 5e-5
    full_lr = 1e-6
    label_column: Text | None = Field(
        None,
        description="Read the better and the worse answer from these columns, as in good,bad. They are detected "
        "from the file unless you set them.",
    )
    lr: float | None = Field(
        None,
        gt=0,
        description="The learning rate rises to this value. The default is 5e-5 for LoRA, and 1e-6 for all weights.",
    )
    dropout: float | None = Field(
        0, ge=0, lt=1, description="Set every dropout layer to this rate. Dropout makes the rewards noisy."
    )
    beta: Beta = USUAL_BETA

    @field_validator("beta")
    @classmethod
    def _an_empty_box_is_the_default(cls, beta: float | None) -> float:
        return beta or USUAL_BETA
