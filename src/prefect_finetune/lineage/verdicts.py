"""What the rows say of one model against one rival."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from prefect_finetune.formatting import describe_interval
from prefect_finetune.scores.outcomes import Array, Outcomes, Rival
from prefect_finetune.scores.resampling import CONFIDENCE, Difference, Families, difference
from prefect_finetune.spec.records import ChangedRow, Ruling

_ROWS_SHOWN = 15
_CHARACTERS_SHOWN = 300


@dataclass(frozen=True)
class Contest:
    """Both have outcomes for the same rows."""

    metric: str
    own: Outcomes
    rival: Rival
    confidence: float = CONFIDENCE
    families: Families = None
    per_byte: bool = False

    def without(self, rows: set[int]) -> Self:
        kept = set(self.own.rows) - rows
        rival = Rival(self.rival.name, self.rival.outcomes.only(kept))
        return replace(self, own=self.own.only(kept), rival=rival)

    @cached_property
    def difference(self) -> Difference:
        return difference(self.metric, self.own, self.rival.outcomes, self.confidence, self.families)

    @property
    def is_clearly_lost(self) -> bool:
        is_defined = self.own.is_defined(self.metric) and self.rival.outcomes.is_defined(self.metric)
        return is_defined and self.difference.is_clear_loss

    def ruling(self, margin: float = 0) -> Ruling:
        metric = self.metric
        if not self.own.is_defined(metric):
            return Ruling(outcome="rejected", metric=metric, reason=f"its {metric} is undefined")
        if not self.rival.outcomes.is_defined(metric):
            reason = f"{metric} is undefined for {self.rival.name}. Set promote_metric, or use `tag`"
            return Ruling(outcome="undecided", metric=metric, reason=reason)
        paired = self.difference
        promoted = paired.exceeds(margin)
        gains = self.own.row_scores(metric) - self.rival.outcomes.row_scores(metric)
        return Ruling(
            outcome="promoted" if promoted else "rejected",
            promoted=promoted,
            metric=metric,
            reason=f"{self._conclusion(margin)}: {self.evidence()}{self._what_would_decide(margin)}",
            rows=len(self.own.rows),
            candidate_score=paired.candidate,
            rival_score=paired.rival,
            difference=paired.gap,
            interval=list(paired.interval),
            p_value=paired.p_value,
            rows_better=int((gains > 0).sum()),
            rows_worse=int((gains < 0).sum()),
            changed_rows=self._changed_rows(gains),
        )

    def _conclusion(self, margin: float) -> str:
        if self.difference.exceeds(margin):
            return f"it is better than {self.rival.name}"
        if self.difference.exceeds(0):
            return f"it is better than {self.rival.name}, but not surely by the margin of {margin:g}"
        if self.difference.is_clear_loss:
            return f"it is worse than {self.rival.name}"
        rows = len(self.own.rows)
        if self.difference.least_gain > 0:
            return (
                f"it leads {self.rival.name}, but too few of the {rows:,} rows differ to rule out chance, "
                f"which takes p of at most {self.difference.highest_p:g}"
            )
        return f"{rows:,} rows cannot tell it from {self.rival.name}"

    def _what_would_decide(self, margin: float) -> str:
        growth = self.difference.growth_to_exceed(margin)
        if growth is None:
            return ""
        rows = float(f"{growth * len(self.own.rows):.2g}")
        return f". If that lead is real, about {rows:,.0f} rows would probably show it"

    def evidence(self) -> str:
        paired = self.difference
        measure = f"{self.metric} per byte" if self.per_byte else self.metric
        ends = describe_interval(paired.interval, signed=True)
        return (
            f"{measure} {paired.candidate:.3f} against {paired.rival:.3f}, a difference of {paired.gap:+.3f} "
            f"({100 * self.confidence:g}% interval {ends}, p = {paired.p_value:.2g})"
        )

    def _changed_rows(self, gains: Array) -> list[ChangedRow]:
        by_size = np.argsort(-np.abs(gains), kind="stable")
        worse = by_size[gains[by_size] < 0][:_ROWS_SHOWN]
        better = by_size[gains[by_size] > 0][:_ROWS_SHOWN]
        return [
            ChangedRow(
                idx=self.own.rows[row],
                better=bool(gains[row] > 0),
                text=self.own.texts[row][:_CHARACTERS_SHOWN],
                label=self.own.label(row),
                before=self.rival.outcomes.describe(self.rival.outcomes.guess[row]),
                after=self.own.describe(self.own.guess[row]),
            )
            for row in (*worse, *better)
        ]
