"""Deployments' forms: the groups of parameters that apply, and their own defaults. A kind's form is in its folder.

A form's docstring is its deployment's description.
"""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from prefect_finetune.spec.compute import Budget, Checkpointing, Compute, Sharding
from prefect_finetune.spec.exports import Exporting
from prefect_finetune.spec.extras import Guarding, Judging
from prefect_finetune.spec.fields import Group, GroupT, Names, Tag, Text
from prefect_finetune.spec.outcome import Delivery, Outcome, Promotion, Tracking
from prefect_finetune.spec.parameters import (
    MOST_EPOCHS,
    Certainty,
    Model,
    ModelChoice,
    OwnMetrics,
    Predicting,
    Preset,
    Sampling,
    Scoring,
    SharedRecipe,
    Tuning,
)
from prefect_finetune.spec.reading import Columns, DataSource, OwnSource, PredictSource, Subset

# pydantic lists the fields of the last base first.


class _AroundTraining(
    Preset, Tracking, OwnMetrics, Promotion, Outcome, Checkpointing, Budget, Sharding, Compute, Sampling
):
    pass


class FinetuneParameters(_AroundTraining, Tuning, SharedRecipe, ModelChoice):
    reads: ClassVar[str | None] = None
    """The `kind` that its data is read as, if it is always the same."""

    @property
    def source(self) -> DataSource | None:
        """Return where the rows come from, or None for the bundled sample."""
        source = self.part(DataSource)
        return source.model_copy(update={"kind": self.reads or source.kind})


class SizedParameters(FinetuneParameters):
    """Those of a deployment that takes what is left unset from the rules of finetune/auto."""

    epochs: float | None = Field(  # type: ignore[assignment]
        None,
        gt=0,
        le=MOST_EPOCHS,
        description="Train for this many passes over the training rows. By default, it follows from the data.",
    )
    lr: float | None = Field(  # type: ignore[assignment]
        None,
        gt=0,
        description="The learning rate rises to this value. By default, it follows from the model and from LoRA.",
    )
    max_length: int | None = Field(
        None, ge=4, description="Cut rows to this many tokens. By default, they stay whole if the model can read them."
    )

    def part(self, group: type[GroupT]) -> GroupT:
        """Until the rules have been applied, what is unset has the group's own default."""
        return group.model_validate(self.model_dump(include=set(group.model_fields), exclude_none=True))

    @property
    def unset(self) -> list[str]:
        given = {"max_steps": self.max_steps or self.epochs, "lr": self.lr, "max_length": self.max_length}
        return [name for name, value in given.items() if value is None]


class AutoParameters(_AroundTraining, Certainty, ModelChoice, OwnSource):
    """Fine-tune on your own rows, with the base model and the recipe chosen from the data. Each choice is explained."""

    model: Text | None = Field(  # type: ignore[assignment]
        None,
        description="Start from this Hub id, folder or stored model (@TAG). It is chosen from the data unless you "
        "set it.",
    )

    @model_validator(mode="after")
    def _a_revision_needs_a_model(self) -> Self:
        if self.revision and not self.model:
            raise ValueError("revision: it is a version of one model. Set model, or leave it out.")
        return self


class DownloadParameters(Preset, Outcome, Sampling, DataSource):
    """Put a dataset in the store, for later runs to use as data=@ID."""


class EvaluateParameters(
    Preset,
    Guarding,
    Judging,
    OwnMetrics,
    Promotion,
    Outcome,
    Budget,
    Sampling,
    Scoring,
    Compute,
    DataSource,
    ModelChoice,
):
    """Score a stored, local or Hub model on a dataset."""

    model: Model = Field(...)


class TargetTestParameters(Budget, Compute):
    checks: Names | None = Field(
        None, description="Make only these checks. The default is those of the quick self-test."
    )


class PredictParameters(Preset, Outcome, Budget, Compute, Predicting, Delivery, PredictSource, ModelChoice):
    """Run a stored, local or Hub model over a file's rows."""

    model: Model = Field(...)


class ReviewParameters(Preset, Budget, Compute, PredictSource):
    """Write the rows that are most worth a person's time to a spreadsheet, with a classifier's suggestions."""

    model: Text = Field(description="Ask the stored classifier with this id or tag, such as @production.")
    rows: int = Field(100, ge=1, le=5000, description="Pick this many rows.")
    output: Text = Field(description="Write them to this .xlsx or .csv file, which may be an s3:// URI.")
    overwrite: bool = Delivery.model_fields["overwrite"]  # type: ignore[assignment]
    trust_remote_code: bool = ModelChoice.model_fields["trust_remote_code"]  # type: ignore[assignment]


class _Teaching(Group):
    teacher: Text = Field(
        description="Ask the endpoint llm://BLOCK, or a Hub id, a folder or a stored model: a classifier, a zero-shot "
        "model or a language model."
    )
    labels: Names | None = Field(
        None,
        description="The teacher chooses one of these, each a NAME or NAME=DESCRIPTION. The default is those that "
        "people have used, or else a classifier's own.",
    )
    label_column: Text | None = Field(
        None, description="People have labelled some rows in this column. It is found by its name unless you set it."
    )
    validation_data: Text | None = Field(None, description="People have labelled these further rows.")
    output: Text | None = Field(
        None, description="Also write the rows with their labels to this file or table, as predict/batch does."
    )
    overwrite: bool = Delivery.model_fields["overwrite"]  # type: ignore[assignment]
    tag: Tag | None = Outcome.model_fields["tag"]  # type: ignore[assignment]
    max_requests: int = Field(10_000, ge=1, description="Refuse to ask an endpoint about more new texts than this.")
    revision: Text | None = ModelChoice.model_fields["revision"]  # type: ignore[assignment]
    trust_remote_code: bool = ModelChoice.model_fields["trust_remote_code"]  # type: ignore[assignment]


class LabelParameters(Preset, Budget, Compute, _Teaching, PredictSource):
    """Have a teacher label rows, and store them as a dataset. People's labels are kept to score on."""


class ExportParameters(Preset, Outcome, Exporting):
    """Convert a stored model to ONNX or GGUF, and score the result in its own runtime."""

    model: Text = Field(description="Export the stored model with this id or tag, such as @production.")
    data: Text | None = Field(
        None, description="Score the export on these labelled rows. The default is the model's own held-out rows."
    )
    query: Text | None = Subset.model_fields["query"]  # type: ignore[assignment]
    text_columns: Names | None = Columns.model_fields["text_columns"]  # type: ignore[assignment]
    label_column: Text | None = Columns.model_fields["label_column"]  # type: ignore[assignment]
    output: Text | None = Field(None, description="Copy the export's files into this new or empty folder.")
    trust_remote_code: bool = ModelChoice.model_fields["trust_remote_code"]  # type: ignore[assignment]
