"""The kinds' shared parameters of training and scoring. Descriptions are the help text of the Prefect UI's forms."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from prefect_finetune.kinds import with_each_kinds
from prefect_finetune.spec.fields import Group, Names, Text

Precision = Literal["auto", "fp32", "bf16", "fp16"]
MOST_EPOCHS = 100_000

# Fields whose default differs between deployments.
Model = Annotated[
    Text,
    Field(description="The model is a Hub id, a folder, or a stored model's id or tag after an @, as in @production."),
]
Epochs = Annotated[float, Field(gt=0, le=MOST_EPOCHS, description="Train for this many passes over the training rows.")]
LearningRate = Annotated[float, Field(gt=0, description="The learning rate rises to this value during the warm-up.")]
LoraRank = Annotated[
    int, Field(ge=0, description="Train a LoRA adapter of this rank. With 0, all weights are trained.")
]
MaxLength = Annotated[
    int | None,
    Field(
        ge=4,
        description="Cut rows to this many tokens. If empty, the model's own limit applies, and at most 2,048 for a "
        "chat.",
    ),
]


class Sampling(Group):
    max_train_rows: int | None = Field(
        None, ge=1, description="Train on a seeded sample of this many rows. All rows are used unless you set it."
    )
    max_eval_rows: int | None = Field(
        None,
        ge=1,
        description="Score a seeded sample of this many rows of each held-out split. All rows are scored unless you "
        "set it.",
    )


class ModelChoice(Group):
    model: Model = "bert-base-cased"
    revision: Text | None = Field(
        None, description="Use this branch, tag or commit of a Hub model. The default is its newest commit."
    )
    trust_remote_code: bool = Field(
        False, description="Run Python code that ships with the model. Read that code first."
    )


@with_each_kinds(lambda parts: parts.prompting)
class Prompting(Group):
    """How a row's text is put to a model. Each kind has its own way."""


class SharedRecipe(Group):
    """The part of a recipe that applies to every kind of model."""

    epochs: Epochs = 3
    max_steps: int | None = Field(None, ge=1, description="Train for this many steps, whatever epochs says.")
    lr: LearningRate = 2e-5
    warmup_steps: int | None = Field(
        None,
        ge=0,
        description="The learning rate rises linearly for this many steps. The default is a tenth of all steps.",
    )
    batch_size: int = Field(16, ge=1, description="Each step learns from this many rows, over all GPUs together.")
    max_length: int | None = Field(
        128,
        ge=4,
        description="Cut rows to this many tokens. An empty box gives the default too, so for whole rows give the "
        "model's own limit.",
    )
    seed: int = Field(
        42, ge=0, lt=2**32, description="The seed decides the order of rows, a new head's weights and dropout."
    )
    dropout: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Set every dropout layer to this rate. The model keeps its own rates unless you set it.",
    )
    weight_decay: float = Field(0.01, ge=0, description="This is AdamW's weight decay. Biases and norms get none.")
    max_grad_norm: float = Field(
        1.0, ge=0, description="Gradients are clipped to this norm. With 0, they are not clipped."
    )
    precision: Precision = Field(
        "auto",
        description="Train in this precision. auto takes bf16 where the hardware has it, fp16 on older GPUs, and "
        "fp32 otherwise.",
    )
    lora_rank: LoraRank = 0
    lora_alpha: float | None = Field(
        None,
        gt=0,
        description="The adapter's output is scaled by this value divided by the rank. The default is twice the rank.",
    )
    lora_dropout: float | None = Field(
        None, ge=0, lt=1, description="Apply this rate of dropout to the adapter's input. There is none by default."
    )
    lora_targets: Names | None = Field(
        None,
        min_length=1,
        description="Adapt only these layers, such as q_proj,v_proj. The default is every linear layer.",
    )
    quantize: Literal["none", "nf4"] = Field(
        "none", description="With LoRA, nf4 keeps the frozen weights in 4 bits, which is known as QLoRA."
    )

    @model_validator(mode="after")
    def _adapter_settings_need_an_adapter(self) -> Self:
        if not self.lora_rank:
            for name in ("lora_alpha", "lora_dropout", "lora_targets", "quantize"):
                if getattr(self, name) not in (None, "none"):
                    raise ValueError(f"{name}: it applies to LoRA, and lora_rank is 0. Set lora_rank, or unset it.")
        return self

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2.0 * self.lora_rank

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def steps(self, rows: int) -> int:
        return self.max_steps or max(1, math.ceil(round(self.epochs * self.steps_per_epoch(rows), 6)))


class Tuning(Group):
    scheduler: Literal["linear", "cosine", "constant"] | None = Field(
        None, description="The learning rate follows this schedule after the warm-up. The default is linear."
    )
    optimizer: Literal["adamw", "adamw_8bit", "adafactor"] | None = Field(
        None, description="The default is adamw. The other two need less memory, but cannot be sharded."
    )
    keep: Literal["last", "best"] | None = Field(
        None,
        description="Store the weights of the last step or of the best one. The best is chosen on a tenth of the "
        "training rows, which are not trained on. The default is last, or best if you set patience.",
    )
    keep_metric: Text | None = Field(
        None, description="This metric chooses the best step. The default is the task's main metric."
    )
    patience: int | None = Field(None, ge=1, description="Stop after this many evaluations without a better score.")
    eval_steps: int | None = Field(
        None, ge=1, description="Evaluate after every this many steps. The default is after each epoch."
    )

    @property
    def has_lean_optimizer(self) -> bool:
        return self.optimizer not in (None, "adamw")

    @property
    def keeps_best(self) -> bool:
        return self.keep == "best" or bool(self.patience)

    @model_validator(mode="after")
    def _choosing_needs_keep_best(self) -> Self:
        if self.patience and self.keep == "last":
            raise ValueError("patience: stopping early keeps the best step. Set keep=best, or leave keep out.")
        if self.keep_metric and not self.keeps_best:
            raise ValueError("keep_metric: it chooses the best step. Set keep=best, or leave it out.")
        return self


class Calibrating(Group):
    calibrate: bool | None = Field(
        None,
        description="Calibrate the probabilities and thresholds on a tenth of the training rows, which are not "
        "trained on. It is on by default if keep is best.",
    )


class Certainty(Group):
    """How sure one can be of a classifier's answers, and of its score."""

    target_accuracy: float | None = Field(
        None,
        ge=0.5,
        le=0.999,
        description="A classifier gives no answer where it is too unsure, so that this share of its answers is right, "
        "such as 0.95.",
    )
    cross_validate: bool | None = Field(
        None,
        description="Also train a classifier five times without a fifth of the rows, to score it on all of them. It is "
        "on by default if target_accuracy needs the rows, or if finetune/auto holds out too few.",
    )


@with_each_kinds(lambda parts: parts.recipe)
class _KindsRecipes(Group):
    pass


# A model's id depends on the order of these fields, and pydantic lists those of the last base first.
class Recipe(Certainty, Calibrating, _KindsRecipes, Prompting, Tuning, SharedRecipe):
    """What decides the trained weights, besides the data and the base model. All of it is in the key."""

    def recorded(self) -> dict[str, Any]:
        """Return the values that go into a model's id. Those of one kind count only if set, so old ids stay."""
        values = {name: value for name, value in self if value is not None or name in SharedRecipe.model_fields}
        return {name: value for name, value in values.items() if name not in self.idle}

    def with_only(self, own: type[Group] | None) -> Self:
        """Return it without other kinds' parameters, whose names may mean something else in this kind's form."""
        foreign = _KindsRecipes.model_fields.keys() - (own or Group).model_fields.keys()
        return self.model_copy(update=dict.fromkeys(foreign))

    @property
    def idle(self) -> set[str]:
        """The parameters that do not change this model. Cross-validation only does if it gives the threshold."""
        return set() if self.target_accuracy and self.cross_validate else {"cross_validate"}

    @property
    def sets_rows_aside(self) -> bool:
        return bool(self.keeps_best or self.calibrate or (self.target_accuracy and not self.cross_validate))

    def rows_set_aside(self, rows: int) -> int:
        """Return how many of the training rows are kept from training, to choose the best step and to calibrate."""
        if self.target_accuracy and not self.cross_validate:
            return min(math.ceil(rows / 5), max(2000, self.rows_for_a_threshold), rows - 1)
        return min(math.ceil(rows / 10), 2000, rows - 1) if self.sets_rows_aside else 0

    @property
    def rows_for_a_threshold(self) -> int:
        """Enough to allow ten mistakes. With fewer, the threshold must be far higher than it need be."""
        return round(10 / (1 - self.target_accuracy)) if self.target_accuracy else 0

    def planned_steps(self, rows: int) -> int:
        return self.steps(rows - self.rows_set_aside(rows))

    def as_traced(self) -> Self:
        """Return the recipe in the precision that a trace uses, where only the width counts."""
        return self.model_copy(update={"precision": "fp32" if self.precision == "fp32" else "bf16"})


class Answering(Group):
    """The answers that a language model writes when it is scored."""

    answer_rows: int | None = Field(
        None, ge=0, description="A language model answers a sample of this many rows for ROUGE-L. The default is 32."
    )
    max_new_tokens: int | None = Field(
        None, ge=1, description="An answer ends after this many tokens. The default is 128."
    )

    @property
    def answers(self) -> int:
        return 32 if self.answer_rows is None else self.answer_rows

    @property
    def answer_tokens(self) -> int:
        return self.max_new_tokens or 128


class Inference(Prompting):
    max_length: MaxLength = None
    precision: Precision = Field(
        "auto",
        description="Run in this precision. auto takes fp32, or 16 bits for a model of over two billion parameters.",
    )


class Scoring(Answering, Inference):
    """What decides a score, besides the data and the model."""

    model_labels: Names | None = Field(
        None,
        description="List the data's label names in the order of the model's outputs, if the model has other names "
        "such as LABEL_0.",
    )


class OwnMetrics(Group):
    """Further scores. They come from stored predictions, on the coordinator, and are in no model's key."""

    metrics: Names | None = Field(
        None,
        description="Also report these metrics: exact_match, last_number, valid_json, chrf, judge, your own as "
        "my_module:my_function, or the name or path of an evaluate module.",
    )
    judge_url: Text | None = Field(
        None,
        description="The judge is asked at this OpenAI-compatible endpoint: llm://BLOCK, or the URL of one that needs "
        "no key.",
    )
    judge_model: Text | None = Field(None, description="This is the name of the judge's model at that endpoint.")
    judge_question: Text | None = Field(
        None,
        description="The judge answers this question with yes or no. By default, it is asked whether the output "
        "agrees with the reference.",
    )

    @model_validator(mode="after")
    def _a_judge_needs_an_endpoint(self) -> Self:
        if "judge" in map(str.lower, self.metrics or ()):
            if not (self.judge_url and (self.judge_model or self.judge_url.startswith("llm://"))):
                raise ValueError("metrics: judge needs an endpoint and a model. Set judge_url and judge_model.")
        elif self.judge_url or self.judge_model or self.judge_question:
            raise ValueError("metrics: the judge is not among them. Add judge, or leave its parameters out.")
        return self


class Generation(Group):
    """How a language model writes."""

    max_new_tokens: int = Field(256, ge=1, description="An answer ends after this many tokens.")
    temperature: float = Field(
        0, ge=0, description="At 0, the model always takes the likeliest token. A higher value gives more variety."
    )
    top_p: float = Field(
        1, gt=0, le=1, description="Sample only from the likeliest tokens that add up to this probability."
    )
    samples: int = Field(
        1, ge=1, description="Write this many answers for each prompt, each in an output row of its own."
    )
    seed: int = Field(42, ge=0, lt=2**32, description="The same seed gives the same samples.")

    @model_validator(mode="after")
    def _draws_need_a_temperature(self) -> Self:
        for name, is_set in {"samples": self.samples > 1, "top_p": self.top_p < 1}.items():
            if is_set and not self.temperature:
                raise ValueError(
                    f"{name}: at temperature 0 a prompt has only one answer. Set temperature, such as 0.7."
                )
        return self


@with_each_kinds(lambda parts: parts.predicting)
class Predicting(Generation, Inference):
    """What decides a prediction, besides the data and the model."""

    max_length: int | None = Field(
        None,
        ge=4,
        description="A classifier cuts rows to this many tokens, and a longer prompt gets no answer. The default is "
        "the model's own limit.",
    )


class Preset(Group):
    preset: Text | None = Field(
        None, description="Take the defaults from this parameter file, given by name or by path."
    )
