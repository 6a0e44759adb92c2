"""Every parameter, defined once. Descriptions are the help text of the Prefect UI's forms."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from prefect_finetune.spec.fields import Duration, Group, Names, Text
from prefect_finetune.spec.reading import DataSource, GlueSource, OwnSource

Precision = Literal["auto", "fp32", "bf16", "fp16"]

# Fields whose default differs between deployments.
Model = Annotated[Text, Field(description="A Hub id, a folder, or @ and the id of a stored model.")]
Epochs = Annotated[float, Field(gt=0, description="Passes over the training rows.")]
LearningRate = Annotated[float, Field(gt=0, description="The peak learning rate.")]


class Sampling(Group):
    max_train_rows: int | None = Field(
        None, ge=1, description="Train on a seeded sample of this many rows. Unset: all rows."
    )
    max_eval_rows: int | None = Field(
        None, ge=1, description="Keep a seeded sample of this many rows of each other split. Unset: all rows."
    )


class ModelChoice(Group):
    model: Model = "bert-base-cased"
    revision: Text | None = Field(None, description="A branch, tag or commit of a Hub model. Unset: the newest commit.")
    trust_remote_code: bool = Field(
        False, description="Run Python code that ships with the model. Read that code first."
    )


class Recipe(Group):
    """What decides the trained weights, besides the data and the base model. All of it is in the key."""

    epochs: Epochs = 3
    max_steps: int | None = Field(None, ge=1, description="Train for this many steps instead of `epochs`.")
    lr: LearningRate = 2e-5
    warmup_steps: int | None = Field(
        None, ge=0, description="Steps of linear warm-up before the linear decay. Unset: a tenth of all steps."
    )
    batch_size: int = Field(16, ge=1, description="Rows per step, over all GPUs together.")
    max_length: int = Field(128, ge=4, description="Rows are cut to this many tokens.")
    seed: int = Field(42, ge=0, lt=2**32, description="Seeds the row order, a new head and dropout.")
    dropout: float | None = Field(
        None, ge=0, lt=1, description="The rate of every dropout layer. Unset: the model's own."
    )
    weight_decay: float = Field(0.01, ge=0, description="AdamW's decay; biases and norms get none.")
    max_grad_norm: float = Field(1.0, ge=0, description="Gradients are clipped to this norm. 0: no clipping.")
    precision: Precision = Field(
        "auto", description="auto: bf16 where the hardware has it, else fp16 on a GPU, else fp32."
    )

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def steps(self, rows: int) -> int:
        return self.max_steps or max(1, math.ceil(round(self.epochs * self.steps_per_epoch(rows), 6)))


class Scoring(Group):
    """What decides a score, besides the data and the model."""

    max_length: int | None = Field(
        None, ge=4, description="Rows are cut to this many tokens. Unset: the model's own length."
    )
    model_labels: Names | None = Field(
        None,
        description="The data's label names in the order of the model's outputs, "
        "for a model whose own names differ or are LABEL_0, LABEL_1.",
    )


class Compute(Group):
    """Where and how fast a job runs. None of it is in a key."""

    gpus: int | None = Field(
        None, ge=0, description="GPUs to use; 0 is the CPU. Unset: this machine's, or 1 on a GPU target."
    )
    processes: int = Field(1, ge=1, description="Processes that share the work when there is no GPU.")
    target: Text | None = Field(
        None,
        description="A target block's name, or local. Unset: the default GPU target "
        "when gpus is 1 or more and there is one, else local.",
    )
    gpu_type: Text | None = Field(None, description="Use only this model of GPU, such as A100 or L4. Unset: any.")
    micro_batch_tokens: int = Field(
        8192, ge=1, description="The most tokens in one forward pass. Lower it to save memory."
    )

    @model_validator(mode="after")
    def _one_process_per_gpu(self) -> Self:
        if self.gpus and self.processes > 1:
            raise ValueError("processes: each GPU gets one process. Set gpus=0 or leave processes out.")
        if self.gpu_type and (self.gpus == 0 or self.processes > 1):
            raise ValueError("gpu_type: this run uses no GPU. Set gpus to 1 or more, or leave gpu_type out.")
        return self


class Budget(Group):
    """What a run may rent and spend. None of it is in a key."""

    spot: Literal["auto", "only", "never"] = Field(
        "auto", description="Spot machines cost less and can be taken away. auto: the cheapest machine of either kind."
    )
    max_price: float | None = Field(None, gt=0, description="The most dollars per machine-hour.")
    max_cost: float | None = Field(
        None, gt=0, description="Checkpoint and stop at this many dollars, by estimate, idle time included."
    )
    max_duration: Duration | None = Field(
        None, description="Checkpoint and stop after this much time on machines, such as 90m or 72h."
    )
    confirm: bool = Field(False, description="Show the plan and wait for a yes before any work starts.")


class Checkpointing(Group):
    checkpoint_steps: int | None = Field(
        None, ge=1, description="Save a checkpoint every this many steps. Unset: on a timer."
    )
    checkpoint_seconds: float = Field(300, gt=0, description="Seconds between checkpoints on the timer.")


class Outcome(Group):
    refresh: bool = Field(False, description="Do the work again although it is cached.")


# One form per deployment. pydantic lists the fields of the last base first.


class GlueParameters(Outcome, Checkpointing, Budget, Sampling, Recipe, Compute, ModelChoice, GlueSource):
    pass


class TextParameters(Outcome, Checkpointing, Budget, Sampling, Recipe, Compute, ModelChoice, OwnSource):
    pass


class DemoParameters(Outcome, Checkpointing, Budget, Sampling, Recipe, Compute, ModelChoice):
    model: Model = "google/bert_uncased_L-2_H-128_A-2"
    epochs: Epochs = 10
    lr: LearningRate = 5e-4


class DownloadParameters(Outcome, Sampling, DataSource):
    pass


class EvaluateParameters(Outcome, Budget, Sampling, Scoring, Compute, DataSource, ModelChoice):
    model: Model = Field(...)
