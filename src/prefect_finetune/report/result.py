"""What a run returns. The terminal, the Prefect UI and the page all show it from here."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from prefect_finetune.data.audit import LEFT_OUT
from prefect_finetune.formatting import (
    counted,
    describe_figure,
    describe_interval,
    describe_mib,
    describe_rows,
    describe_seconds,
    filled,
)
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.details import EvaluationSummary
from prefect_finetune.report.drift import describe_drift
from prefect_finetune.report.sections import describe_verdict
from prefect_finetune.spec.folds import CROSS_VALIDATED, CROSS_VALIDATION
from prefect_finetune.spec.labelling import Labelling
from prefect_finetune.spec.plans import Attempt, Spend, describe_spend
from prefect_finetune.spec.records import Abstention, Choice, Forgetting, Review, SuspectRow, Verdict
from prefect_finetune.spec.references import (
    PROBE,
    TEACHER,
    DatasetRef,
    Drift,
    Intervals,
    Lead,
    PredictionsRef,
    Record,
    Reference,
    Rivals,
    Scores,
    Training,
)


def _beside_tfidf(title: str, lead: Lead | None) -> dict[str, str]:
    cells = {title: describe_figure(lead.score) if lead else "", "difference from it": ""}
    if lead and lead.difference is not None:
        cells["difference from it"] = f"{lead.difference:+.3f} ({describe_interval(lead.interval, signed=True)})"
    return cells


def _rival_cell(lead: Lead | None) -> str:
    return describe_figure(lead.score) if lead else ""


def _interval_cell(intervals: Mapping[str, Sequence[float] | None], metric: str, score: float | None) -> str:
    if ends := intervals.get(metric):
        return describe_interval(ends)
    if score is None:
        return "none: no score"
    return "none: no spread in these rows" if metric in intervals else "none: not kept by row"


def score_table(
    task: str,
    metrics: Scores,
    intervals: Intervals,
    baseline: Scores,
    tfidf: Rivals,
    rivals: Mapping[str, Rivals] = MappingProxyType({}),
) -> list[dict[str, str]]:
    kind = kind_of(task)
    return [
        {
            "split": split,
            "rows": describe_figure(rows),
            "metric": name,
            "score": describe_figure(figures[name]),
            "95% interval": _interval_cell(intervals.get(split, {}), name, figures[name]),
            **(_beside_tfidf(kind.tfidf_title, tfidf.get(split, {}).get(name)) if tfidf else {}),
            **{title: _rival_cell(leads.get(split, {}).get(name)) for title, leads in rivals.items() if leads},
            kind.baseline_title: describe_figure(baseline[split][name]) if name in baseline.get(split, {}) else "",
        }
        for split, figures in metrics.items()
        for name, rows in kind.shown_metrics(figures).items()
    ]


def summary_table(scores: EvaluationSummary) -> list[dict[str, str]]:
    return score_table(scores.task, scores.metrics, scores.intervals, scores.baseline, scores.tfidf, scores.rivals)


def _describe_abstention(found: Abstention) -> str:
    coverage = f"{describe_figure(found.coverage)} ({describe_interval(found.coverage_interval)})"
    text = f"below a confidence of {found.min_confidence:.4f}; on {found.split}, coverage {coverage}"
    if found.accuracy is None:
        return text
    return f"{text} and accuracy {found.accuracy:.3f} ({describe_interval(found.accuracy_interval)})"


class Result(BaseModel, ABC):
    model_config = ConfigDict(extra="allow", protected_namespaces=(), defer_build=True)

    run: str
    tag: str | None = None
    report: str = ""
    headline: str = ""

    def as_json(self) -> dict[str, Any]:
        """Return the result without the parts that this run does not have."""
        return self.model_dump(exclude=type(self).model_fields.keys() - self.model_fields_set)

    @abstractmethod
    def table(self) -> list[dict[str, str]]: ...

    @abstractmethod
    def facts(self) -> dict[str, str]: ...

    @abstractmethod
    def summary(self) -> str:
        """Say what came of the run, in the few words that the UI shows without a click."""


class DatasetResult(Reference):
    task: str
    rows: dict[str, int]

    @classmethod
    def of(cls, dataset: DatasetRef) -> Self:
        return cls(**dataset.brief(), task=dataset.info.task, rows=dataset.info.split_rows)


class EvaluationResult(Reference):
    rows: dict[str, int]
    precision: str
    scored_rows: str | None = None
    """The predictions with the other columns of the user's file, if it has any."""


class PredictionsResult(PredictionsRef):
    output: str | None = None
    guarded_cells: int = 0
    """Cells of a CSV file that got a ' before them, since a spreadsheet would run them."""


class OwnMetricResult(Record):
    source: str
    """A digest of its code or its settings. Its scores are cached under that."""
    rows: dict[str, int]
    model_labelled: bool


def _cached(reference: Reference) -> str:
    return " (cached)" if reference.cached else ""


class RunResult(Result):
    """A run's result. Its extra fields name the model that the run started from, and hold the kind's own figures."""

    dataset: DatasetResult
    changes: dict[str, str] = {}
    model: Reference | None = None
    training: Training | None = None
    evaluation: EvaluationResult | None = None
    metrics: Scores = {}
    intervals: Intervals = {}
    baseline: Scores = {}
    """TF-IDF's scores for a classifier, a dictionary's for entities, and otherwise the base model's."""
    constant_baseline: Scores = {}
    tfidf: Rivals = {}
    """For embeddings, it is BM25."""
    probe: Rivals = {}
    teacher: Rivals = {}
    labelling: Labelling | None = None
    """How the dataset came by its labels, if a teacher gave them."""
    abstention: Abstention | None = None
    forgetting: Forgetting | None = None
    own_metrics: dict[str, OwnMetricResult] = {}
    suspect_rows: list[SuspectRow] = []
    warnings: dict[str, str] = {}
    """What is wrong with the model, by a few words for the headline."""
    findings: dict[str, str] = {}
    """What to know beside the scores, by the name of the check that found it."""
    rows_left_out: dict[str, int] = {}
    """Per split, those that the model knew from training."""
    choices: list[Choice] = []
    command: str | None = None
    predictions: PredictionsResult | None = None
    drift: Drift | None = None
    review: Review | None = None
    promotion: Verdict | None = None
    attempts: list[Attempt] = []
    spend: Spend | None = None

    def _beside(self) -> Scores:
        is_tfidf = self.tfidf and not kind_of(self.dataset.task).scored_beside_base
        return self.constant_baseline if is_tfidf else self.baseline

    def table(self) -> list[dict[str, str]]:
        rivals = {PROBE: self.probe, TEACHER: self.teacher}
        rows = score_table(self.dataset.task, self.metrics, self.intervals, self._beside(), self.tfidf, rivals)
        for row in rows:
            if own := self.own_metrics.get(row["metric"]):
                row["rows"] = describe_figure(own.rows[row["split"]])
                row["metric"] += " (model-labelled)" if own.model_labelled else ""
        return rows

    def summary(self) -> str:
        if self.review:
            return f"{counted(self.review.rows, 'row')} to review"
        if self.predictions:
            cut = f", {counted(self.predictions.cut, 'row')} cut" if self.predictions.cut else ""
            drift = "Drift. " if self.drift and self.drift.detected else ""
            return f"{drift}{self.predictions.rows:,} predictions{cut}"
        rows = self.table()
        if not rows and self.labelling:
            return counted(self.labelling.model_labelled, "model-labelled row")
        if not rows:
            return f"Rows: {describe_rows(self.dataset.rows)}"
        split = rows[0]["split"]
        scores = ", ".join(f"{row['metric']} {row['score']}" for row in rows if row["split"] == split)
        outcome = f"; {self.promotion.tag}: {self.promotion.outcome}" if self.promotion else ""
        sentences = [*self.warnings, f"{scores} on {split}{outcome}"]
        if self.abstention and self.abstention.coverage:
            sentences.append(f"Answers {self.abstention.coverage:.0%} of the rows")
        if left_out := self.rows_left_out.get(split):
            sentences.append(f"{counted(left_out, 'trained row')} left out")
        if checks := [name for name in self.findings if name != LEFT_OUT]:
            sentences.append(f"Look at: {', '.join(checks)}")
        return ". ".join(sentences)

    def facts(self) -> dict[str, str]:
        dataset = self.dataset
        lines = {
            "Warning": " ".join(self.warnings.values()),
            "Checks": " ".join(self.findings.values()),
            "Run": self.run,
            "Dataset": f"{dataset.id}{_cached(dataset)}: {dataset.task}, {describe_rows(dataset.rows)}",
            "Tag": self.tag,
            "Changed": "; ".join(self.changes.values()),
            "Abstains": _describe_abstention(self.abstention) if self.abstention else None,
            "Moved": str(self.forgetting) if self.forgetting else None,
            "Folds": CROSS_VALIDATED if CROSS_VALIDATION in self.metrics else None,
            **(self.labelling.facts() if self.labelling else {}),
            "Drift": describe_drift(self.drift) if self.drift else None,
            "Review": str(self.review) if self.review else None,
            "Promotion": describe_verdict(self.promotion) if self.promotion else None,
        }
        training = self.training
        if self.model and training:
            resumed = f", resumed from step {training.resumed_from_step:,}" if training.resumed_from_step else ""
            steps = f"{counted(training.steps, 'step')} in {describe_seconds(training.seconds)}"
            steps += f" ({training.skipped_steps:,} skipped)" if training.skipped_steps else ""
            lines["Training"] = f"{steps} on {training.hardware}{resumed}{_cached(self.model)}"
            if training.kept_step:
                lines["Kept"] = f"step {training.kept_step:,}, the best on {training.set_aside_rows:,} set-aside rows"
            if training.peak_memory_mib:
                peak = describe_mib(training.peak_memory_mib)
                estimate = describe_mib(training.estimated_memory_mib)
                lines["Memory"] = f"{peak} at most (estimated: {estimate}), {training.strategy}"
        if self.spend and (len(self.attempts) > 1 or any(attempt.flow_run for attempt in self.attempts)):
            lines["Used"] = describe_spend(self.spend, len(self.attempts))
        return filled(lines | self._places() | {"Report": self.report, "Same as": self.command})

    def _places(self) -> dict[str, str | None]:
        if made := self.predictions:
            empty = f", none for {made.unanswered:,} of the input's" if made.unanswered else ""
            empty += f", {made.cut:,} read only in part (see the column cut)" if made.cut else ""
            guarded = f" (with ' before {counted(made.guarded_cells, 'cell')})" if made.guarded_cells else ""
            output = made.output and made.output + guarded
            return {"Predictions": f"{made.uri}{_cached(made)}: {made.rows:,} rows{empty}", "Output": output}
        evaluation = self.evaluation
        if not evaluation:
            return {"Files": self.dataset.uri, "Output": self.labelling.output if self.labelling else None}
        unscored = [split for split in evaluation.rows if split not in self.metrics]
        note = f" ({', '.join(unscored)}: no labels, so no score)" if unscored else ""
        predictions = f"{evaluation.uri}/predictions{_cached(evaluation)}{note}"
        model = self.model.uri if self.model else None
        return {"Predictions": predictions, "Scored rows": evaluation.scored_rows, "Model": model}
