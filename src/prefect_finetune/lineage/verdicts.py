"""What the rows say of one model against one rival."""

from typing import Any

import numpy as np

from prefect_finetune.formatting import describe_interval
from prefect_finetune.scores.outcomes import Outcomes
from prefect_finetune.scores.resampling import Families, difference
from prefect_finetune.spec.parameters import Promotion
from prefect_finetune.spec.records import ChangedRow

_ROWS_SHOWN = 15
_CHARACTERS_SHOWN = 300


def _changed_rows(own: Outcomes, other: Outcomes, gains: Any) -> list[ChangedRow]:
    order = np.argsort(-np.abs(gains), kind="stable")
    return [
        ChangedRow(
            idx=own.rows[row],
            better=better,
            text=own.texts[row][:_CHARACTERS_SHOWN],
            label=own.label(row),
            before=other.describe(other.guess[row]),
            after=own.describe(own.guess[row]),
        )
        for better in (False, True)
        for row in order[gains[order] > 0 if better else gains[order] < 0][:_ROWS_SHOWN]
    ]


def judge(
    metric: str, own: Outcomes, other: Outcomes, rules: Promotion, rival: str, unit: str = "", families: Families = None
) -> dict[str, Any]:
    """The fields of a verdict that follow from the rows."""
    if not own.is_defined(metric):
        return {"outcome": "rejected", "reason": f"its {metric} is undefined"}
    if not other.is_defined(metric):
        return {
            "outcome": "undecided",
            "reason": f"{metric} is undefined for {rival}. Set promote_metric, or use `tag`",
        }
    found, gains = (
        difference(metric, own, other, rules.promote_confidence, families),
        own.row_scores(metric) - other.row_scores(metric),
    )
    gap, promoted = found.candidate - found.rival, found.exceeds(rules.promote_margin)
    if promoted:
        finding = f"it is better than {rival}"
    elif found.exceeds(0):
        finding = f"it is better than {rival}, but not surely by the margin of {rules.promote_margin:g}"
    elif found.is_clear_loss:
        finding = f"it is worse than {rival}"
    else:
        finding = f"{len(own.rows):,} rows cannot tell it from {rival}"
    return {
        "outcome": "promoted" if promoted else "rejected",
        "promoted": promoted,
        "reason": f"{finding}: {metric}{unit} {found.candidate:.3f} against {found.rival:.3f}, a difference of "
        f"{gap:+.3f} ({100 * found.confidence:g}% interval {describe_interval(found.interval, signed=True)}, "
        f"p = {found.p_value:.2g})",
        "rows": len(own.rows),
        "candidate_score": found.candidate,
        "rival_score": found.rival,
        "difference": gap,
        "interval": list(found.interval),
        "p_value": found.p_value,
        "rows_better": int((gains > 0).sum()),
        "rows_worse": int((gains < 0).sum()),
        "changed_rows": _changed_rows(own, other, gains),
    }
