"""Each deployment's form: the groups of parameters that apply to it, and its own defaults.

A form's docstring is its deployment's description.
"""

from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from prefect_finetune.spec.exports import Exporting
from prefect_finetune.spec.fields import GroupT, Names, Text
from prefect_finetune.spec.parameters import (
    Answering,
    Beta,
    Budget,
    Checkpointing,
    Classifying,
    Compute,
    Delivery,
    Epochs,
    LearningRate,
    LoraRank,
    MaxLength,
    Model,
    ModelChoice,
    Outcome,
    OwnMetrics,
    Predicting,
    Preference,
    Prefixing,
    Preset,
    Promotion,
    Sampling,
    Scoring,
    SearchPrompts,
    Sharding,
    SharedRecipe,
    Thinking,
    Tracking,
    Tuning,
)
from prefect_finetune.spec.reading import (
    DataSource,
    EmbeddingsSource,
    GlueSource,
    InstructSource,
    OwnSource,
    PredictSource,
    PreferenceSource,
    Seq2SeqSource,
    TokensSource,
)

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


class GlueParameters(Classifying, FinetuneParameters, GlueSource):
    """Fine-tune a model on one of the nine GLUE tasks, and score it."""


class SizedParameters(FinetuneParameters):
    """Those of a deployment that takes what is left unset from the rules of finetune/auto."""

    epochs: float | None = Field(  # type: ignore[assignment]
        None,
        gt=0,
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


class TextParameters(Classifying, SizedParameters, OwnSource):
    """Fine-tune a classifier or a regressor on your own rows. `prefect-finetune inspect` shows how they are read."""


class DemoParameters(FinetuneParameters):
    """Teach a tiny model to route a bundled sample of model-labelled support tickets."""

    model: Model = "google/bert_uncased_L-2_H-128_A-2"
    epochs: Epochs = 10
    lr: LearningRate = 5e-4

    @property
    def source(self) -> None:
        return None


class InstructParameters(Answering, Thinking, FinetuneParameters, InstructSource):
    """Teach a causal language model to answer instructions or conversations, and compare it with its base."""

    reads = "instruct"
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
            return values | {"lr": 2e-5 if values.get("lora_rank") in (0, "0") else 2e-4}
        return values


class PreferenceParameters(Answering, Thinking, Preference, FinetuneParameters, PreferenceSource):
    """Teach a causal language model to prefer the chosen answer of each pair to the rejected one, by DPO."""

    reads = "preference"
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    epochs: Epochs = 1
    lr: float | None = Field(  # type: ignore[assignment]
        None,
        gt=0,
        description="The learning rate rises to this value. The default is 5e-5 for LoRA, and 1e-6 for all weights.",
    )
    max_length: MaxLength = None
    dropout: float | None = Field(
        0, ge=0, lt=1, description="Set every dropout layer to this rate. Dropout makes the rewards noisy."
    )
    lora_rank: LoraRank = 16
    beta: Beta = 0.1

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        unset = {"lr": 1e-6 if values.get("lora_rank") in (0, "0") else 5e-5, "beta": 0.1}
        return values | {name: value for name, value in unset.items() if values.get(name) is None}


class TokensParameters(SizedParameters, TokensSource):
    """Teach a model to mark entities in a text, from tagged tokens or from character spans."""

    reads = "tokens"
    max_length: int | None = Field(
        None,
        ge=4,
        description="A longer text is read in overlapping windows of this size. By default, it follows from the data.",
    )


class Seq2SeqParameters(Prefixing, SizedParameters, Seq2SeqSource):
    """Teach an encoder-decoder model, such as T5 or BART, to summarise, translate or rewrite a text."""

    reads = "seq2seq"
    model: Model = "google/flan-t5-small"
    max_length: int | None = Field(
        None,
        ge=4,
        description="Cut sources and targets to this many tokens each. By default, they stay whole if they can.",
    )
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        description="A scored output ends after this many tokens. The default is the longest target, or 128.",
    )


class EmbeddingsParameters(SearchPrompts, SizedParameters, EmbeddingsSource):
    """Teach an embedding model to find each query's documents, and compare it with its base and with BM25."""

    reads = "embeddings"
    model: Model = "sentence-transformers/all-MiniLM-L6-v2"
    batch_size: int = Field(
        64,
        ge=2,
        description="Each step learns from this many rows, over all GPUs together. A row's negatives are the other "
        "rows' documents.",
    )


FORMS: dict[str, type[FinetuneParameters]] = {
    "glue": GlueParameters,
    "text": TextParameters,
    "instruct": InstructParameters,
    "preference": PreferenceParameters,
    "tokens": TokensParameters,
    "seq2seq": Seq2SeqParameters,
    "embeddings": EmbeddingsParameters,
    "demo": DemoParameters,
}
"""Those of the `finetune` flow, by deployment."""


class AutoParameters(_AroundTraining, ModelChoice, OwnSource):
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
    Preset, OwnMetrics, Promotion, Outcome, Budget, Sampling, Scoring, Compute, DataSource, ModelChoice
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


class ExportParameters(Preset, Outcome, Exporting):
    """Convert a stored model to ONNX or GGUF, and score the result in its own runtime."""

    model: Text = Field(description="Export the stored model with this id or tag, such as @production.")
    output: Text | None = Field(None, description="Copy the export's files into this new or empty folder.")
    trust_remote_code: bool = ModelChoice.model_fields["trust_remote_code"]  # type: ignore[assignment]
