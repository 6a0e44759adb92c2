"""What is kept beside a dataset, a model or its scores, for checks and reports to show."""

from pydantic import Field

from prefect_finetune.spec.references import Record, Scores


class Audit(Record):
    """Counts that the checks of a dataset rest on."""

    classes: dict[str, list[int]]
    """Rows per split and class."""
    varies: bool = True
    duplicates: int = 0
    conflicts: int = 0
    overlap: dict[str, int] = Field(default_factory=dict)


class ClassFigures(Record):
    rows: int
    precision: float | None
    recall: float | None
    f1: float | None


class Mistake(Record):
    idx: int
    texts: list[str]
    label: str
    prediction: str
    confidence: float | None


class Breakdown(Record):
    per_class: dict[str, ClassFigures] = Field(default_factory=dict)
    mistakes: list[Mistake] = Field(default_factory=list)
    confusion: list[list[int]] = Field(default_factory=list)
    """[true class][predicted class]."""
    confused: list[int] = Field(default_factory=list)
    """The classes that `confusion` shows. One more row and column, if there, stand for all others."""


class Comparison(Record):
    """What a language model answered to one row, beside its base model."""

    idx: int
    prompt: str
    reference: str
    answer: str
    base_answer: str | None = None


class StepRecord(Record):
    step: int
    lr: float
    loss: float | None
    grad_norm: float | None
    """Before clipping. None, like the loss, where it was not finite."""


class EpochRecord(Record):
    step: int
    epoch: float
    scores: Scores


class History(Record):
    steps: list[StepRecord] = Field(default_factory=list)
    epochs: list[EpochRecord] = Field(default_factory=list)
