"""What the manifest of each type of artifact says about it. A field with a default is one that some manifests lack."""

from typing import Any

from pydantic import Field, model_validator

from prefect_finetune.spec.exports import ExportScores
from prefect_finetune.spec.records import Audit
from prefect_finetune.spec.references import DatasetInfo, ModelSource, Record, Scores, Training


class DatasetDetails(Record):
    info: DatasetInfo
    source: str | None = None
    """Where the first run to make it read its rows."""
    audit: Audit | None = None
    """None for rows that we made ourselves, as the self-test does."""

    @property
    def scores_no_trained_rows(self) -> bool:
        """Whether copies of its own training rows were looked for, and left out of its other splits."""
        return self.audit is not None and self.audit.left_out is not None


class BaseDetails(Record):
    name: str
    version: str


class ModelDetails(Record):
    dataset: str
    task: str
    base_model: str
    """The `version` of the model that it started from."""
    base_model_name: str
    recipe: dict[str, Any]
    """As the release that trained it wrote it, which today's `Recipe` may refuse."""
    training: Training
    packages: dict[str, str]
    flow_run: str | None = None
    caveats: dict[str, str] = Field(default_factory=dict)
    """What the engine noticed, by the name of the check."""
    texts: int | None = None
    """How many it reads in a row."""
    base: ModelSource | None = None
    """What an adapter needs beside it, or what a model is scored beside."""
    min_confidence: float | None = None
    """Below it, the model gives no answer."""
    replay: str | None = None
    """The dataset whose rows it learned beside those of `dataset`."""
    extras: list[str] = Field(default_factory=list)
    """Where the store has its teacher and the code of its rewards."""

    @property
    def datasets(self) -> list[str]:
        """All that it was trained on."""
        return [self.dataset, self.replay] if self.replay else [self.dataset]

    @property
    def target_accuracy(self) -> float | None:
        return self.recipe.get("target_accuracy")

    @property
    def is_adapter(self) -> bool:
        return bool(self.recipe.get("lora_rank"))


class EvaluationDetails(Record):
    dataset: str
    model: str
    """The `version` of the model that was scored."""
    task: str
    metrics: Scores
    baseline: Scores
    """The same for the model's base, if that was scored; else for always giving one answer, or nothing."""
    predictions: dict[str, int]
    """Rows per split, labelled or not."""
    precision: str
    caveats: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _infer_task(cls, details: dict[str, Any]) -> dict[str, Any]:
        """Up to 0.3.0 an evaluation named no task, and only those of conversations counted tokens."""
        if "task" in details:
            return details
        counts_tokens = any("tokens" in figures for figures in details["metrics"].values())
        return details | {"task": "instruct" if counts_tokens else "text"}


class PredictionsDetails(Record):
    dataset: str
    model: str
    rows: int
    input_rows: int
    unanswered: int
    precision: str
    cut: int = 0
    """Rows of which the model read only the start."""


class ExportDetails(Record):
    model: str
    dataset: str
    scores: ExportScores
    format: str
    quantize: str


class CheckpointDetails(Record):
    step: int
    """For a shard of predictions, the row where it ends."""
