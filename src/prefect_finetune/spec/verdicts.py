"""What the promotion gate decided."""

from typing import Literal

from pydantic import Field

from prefect_finetune.spec.references import Record


class ChangedRow(Record):
    idx: int
    better: bool
    text: str
    label: str | None
    before: str
    after: str


class Verdict(Record):
    """The rival is the tag's holder or, where there is none, the baseline."""

    tag: str
    outcome: Literal["promoted", "rejected", "unchanged"]
    promoted: bool = False
    reason: str
    candidate: str
    holder: str | None
    dataset: str
    split: str
    metric: str
    margin: float
    confidence: float
    rows: int | None = None
    candidate_score: float | None = None
    rival_score: float | None = None
    difference: float | None = None
    """The candidate's score minus the rival's."""
    interval: list[float] | None = None
    p_value: float | None = None
    rows_better: int | None = None
    rows_worse: int | None = None
    changed_rows: list[ChangedRow] = Field(default_factory=list)
    """A few of each kind."""
    warnings: list[str] = Field(default_factory=list)
