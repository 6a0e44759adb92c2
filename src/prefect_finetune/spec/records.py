"""What is kept beside a dataset, a model, its scores or a tag, for checks and reports to show."""

import math
from statistics import median
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer

from prefect_finetune.spec.references import Figures, Record, Scores, direction

SET_ASIDE = "set_aside"
"""Among the scores during training, those of the rows that were set aside from it."""


class Audit(Record):
    """Counts that the checks of a dataset rest on."""

    classes: dict[str, list[int]]
    """Rows per split and class."""
    varies: bool = True
    duplicates: int = 0
    conflicts: int = 0
    overlap: dict[str, int] = Field(default_factory=dict)
    left_out: dict[str, int] | None = None
    """Scored rows per split that a model would have known. None in a dataset from before they were looked for."""


class StepRecord(Record):
    step: int
    lr: float
    loss: float | None
    grad_norm: float | None
    """Before clipping. None, like the loss, where it was not finite."""
    figures: Figures = Field(default_factory=dict, exclude_if=lambda figures: not figures)
    """Of the samples that the model wrote for this step, if it wrote any."""


def skipped_steps(steps: list[StepRecord]) -> int:
    """How many of them changed no weight, since their gradient was not finite."""
    return sum(step.grad_norm is None for step in steps)


def is_mostly_skipped(skipped: int, steps: int) -> bool:
    return skipped > steps / 2


def divergence(steps: list[StepRecord], squared: bool = False) -> str | None:
    """Say how the loss rose, if that is beyond the noise between batches. `squared` errors vary far more."""
    losses = [step.loss for step in steps if step.loss is not None]
    if not losses:
        return None
    first = losses[0]
    last = median(losses[len(losses) * 2 // 3 :])
    has_risen = last > (50 * first if squared else 2 * first + 1)
    return f"the loss rose from {first:,.2f} to {last:,.2f}" if has_risen else None


class EpochRecord(Record):
    step: int
    epoch: float
    scores: Scores


class History(Record):
    steps: list[StepRecord] = Field(default_factory=list)
    epochs: list[EpochRecord] = Field(default_factory=list)


def best_step(evaluations: list[EpochRecord], metric: str) -> int:
    """Return the step with the best score on the set-aside rows. A tie goes to the lower loss."""
    return max(evaluations, key=lambda each: merit(each.scores[SET_ASIDE], metric)).step


def merit(figures: Figures, metric: str) -> tuple[float, float]:
    """Return a key by which better figures sort later. An undefined score is the worst."""
    score = figures[metric]
    signed_score = -math.inf if score is None else direction(metric) * score
    return signed_score, -(figures.get("loss") or 0)


class PauseRecord(Record):
    """The scores of a run that was paused for a sweep to compare it with others."""

    step: int
    figures: Figures


class SuspectRow(Record):
    """A row whose label a model disputes, though it was not trained on that row."""

    split: str
    position: int
    text: str
    label: str
    suggestion: str
    disputed_by: str
    file: str | None = None
    line: int | None = None


class Choice(Record):
    """A parameter that finetune/auto has set."""

    name: str
    value: Any
    reason: str


class Advice(Record):
    choices: list[Choice]
    command: str
    """The explicit command that does the same."""


class Abstention(Record):
    """A model's threshold, and what comes of it on the rows of one split."""

    target_accuracy: float
    min_confidence: float
    split: str
    rows: int
    coverage: float | None
    """The share of the rows that it answers."""
    coverage_interval: list[float] | None
    accuracy: float | None
    """Of its answers. None if it gives none."""
    accuracy_interval: list[float] | None

    @property
    def misses_target(self) -> bool:
        """Beyond doubt."""
        return bool(self.accuracy_interval and self.accuracy_interval[1] < self.target_accuracy)

    @property
    def fault(self) -> str | None:
        if self.min_confidence > 1:
            return f"it answers no row, since no confidence was shown to give an accuracy of {self.target_accuracy:g}"
        if self.misses_target:
            return f"its answers have an accuracy of {self.accuracy:.3f}, clearly below {self.target_accuracy:g}"
        return None


class Forgetting(Record):
    """How far a language model has moved from its base, on the bundled general prompts."""

    prompts: int
    kl: float
    """Of the model's distribution from the base's, in nats for each token of the answers."""
    right: int | None = None
    """The prompts that it answers rightly. None if it was not asked to write."""
    base_right: int | None = None

    def __str__(self) -> str:
        moved = f"KL {self.kl:.3f} a token from its base, on {self.prompts} general prompts"
        if self.right is None:
            return moved
        return f"{moved}; it answers {self.right} rightly, and its base {self.base_right}"


class Review(Record):
    rows: int
    output: str
    picked_as: dict[str, int]
    """How many rows were picked as unsure, as novel, and at random."""

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.picked_as.items())
        return f"{self.output} has {self.rows:,} rows to label: {reasons}. Its suggestions are model-labelled."


class ChangedRow(Record):
    idx: int
    better: bool
    text: str
    label: str | None
    before: str
    after: str


class Ruling(Record):
    """What the gate found. The rival is the tag's holder or, where there is none, the baseline."""

    outcome: Literal["promoted", "rejected", "unchanged", "undecided"]
    promoted: bool = False
    reason: str
    metric: str
    rows: int | None = None
    rows_left_out: int = 0
    """Those that either model was trained on."""
    per_byte: bool = False
    """Whether the scores are per byte of answer, since the tokenizers differ."""
    candidate_score: float | None = None
    rival_score: float | None = None
    difference: float | None = None
    """The candidate's score minus the rival's."""
    interval: list[float] | None = None
    p_value: float | None = None
    rows_better: int | None = None
    rows_worse: int | None = None
    changed_rows: list[ChangedRow] = Field(default_factory=list)
    """A few that got better, and a few that got worse."""
    warnings: list[str] = Field(default_factory=list)


class Verdict(Ruling):
    """The same, with what the gate was asked."""

    tag: str
    candidate: str
    holder: str | None
    dataset: str
    split: str
    margin: float
    confidence: float
    added_labels: list[str] = Field(default_factory=list)
    """Today's classes that the holder lacks."""
    dropped_labels: list[str] = Field(default_factory=list)
    renamed_labels: dict[str, str] = Field(default_factory=dict)


StoredVerdict = Annotated[Verdict, PlainSerializer(lambda verdict: verdict.model_dump(exclude={"changed_rows"}))]
"""Tags and notes keep a verdict without the user's rows."""


class Section(Record):
    """One part of a report: an artifact in the Prefect UI, and a section of the HTML page."""

    key: str
    description: str
    format: Literal["markdown", "table", "image"] = Field(alias="kind")
    data: Any
    holds_rows: bool = False
    """Whether it quotes the user's data."""
