"""How a stored model's threshold does on scored rows."""

from prefect_finetune.lineage.baselines import ScoredSplit
from prefect_finetune.scores.abstention import COVERAGE, Decisions
from prefect_finetune.spec.records import Abstention
from prefect_finetune.store import Artifact


def decisions_of(model: Artifact, split: ScoredSplit) -> Decisions:
    """A model without a threshold answers every row."""
    confidences = split.kind.confidences(split.store, split.evaluation, split.name)
    return Decisions(split.outcomes("accuracy"), confidences, model.as_model.min_confidence or 0)


def measure_abstention(decisions: Decisions, target: float, split: ScoredSplit) -> Abstention:
    answers = decisions.answers
    return Abstention(
        target_accuracy=target,
        min_confidence=decisions.min_confidence,
        split=split.name,
        rows=len(decisions.outcomes.rows),
        coverage=decisions.coverage.score(COVERAGE),
        coverage_interval=split.interval(COVERAGE, decisions.coverage),
        accuracy=answers.score("accuracy"),
        accuracy_interval=split.interval("accuracy", answers),
    )


def abstention_of(model: Artifact, split: ScoredSplit) -> Abstention | None:
    target = model.as_model.target_accuracy
    if not (target and split.info.decision_split):
        return None
    return measure_abstention(decisions_of(model, split), target, split)
