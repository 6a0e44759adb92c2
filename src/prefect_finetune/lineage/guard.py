"""Whether a language model has got worse than its base, on rows that have nothing to do with its task."""

from typing import NamedTuple

from prefect_finetune.lineage.baselines import ScoredSplit
from prefect_finetune.lineage.verdicts import Contest
from prefect_finetune.store import Artifact, Store

GUARD = "guard"
"""What results call those rows, among the splits."""


class Guard(NamedTuple):
    evaluation: Artifact
    margin: float

    def harm(self, store: Store, confidence: float) -> str | None:
        """Say how it got worse, if that is beyond both doubt and the margin."""
        split = ScoredSplit(store, self.evaluation)
        metric = split.info.metrics[0]
        base = split.base(metric) if self.evaluation.as_evaluation.baseline else None
        if not base:
            return None
        contest = Contest(metric, split.outcomes(metric), base, confidence, split.families)
        if not contest.is_clearly_lost or abs(contest.difference.gap) <= self.margin:
            return None
        return (
            f"it is worse than {base.name} on the guard rows: {contest.evidence()}. "
            "Lower lr, set replay_data, or raise guard_margin"
        )
