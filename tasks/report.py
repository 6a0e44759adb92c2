"""The report task: a run's result, its artifacts in the UI, and its page."""

import logging
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial

from prefect.runtime import flow_run

from prefect_finetune.data.outputs import Destination
from prefect_finetune.formatting import show_value, show_values, table
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.abstention import abstention_of
from prefect_finetune.lineage.baselines import ScoredSplit, own_scores, rival_scores, tfidf_scores
from prefect_finetune.lineage.columns import places_of, scored_rows
from prefect_finetune.lineage.details import hub_commit, intervals_of
from prefect_finetune.lineage.guard import GUARD, Guard
from prefect_finetune.lineage.rows import RunHistory
from prefect_finetune.report.curves import loss_section
from prefect_finetune.report.drift import drift_sections
from prefect_finetune.report.progress import log
from prefect_finetune.report.publishing import name_output, publish
from prefect_finetune.report.result import (
    DatasetResult,
    EvaluationResult,
    OwnMetricResult,
    PredictionsResult,
    RunResult,
)
from prefect_finetune.report.sections import fields_sections, suspects_section, verdict_section
from prefect_finetune.report.warnings import loss_to
from prefect_finetune.run import ModelRun, Results
from prefect_finetune.scores import json_fields
from prefect_finetune.scores.judge import Judge
from prefect_finetune.spec.extras import Guarding
from prefect_finetune.spec.jobs import EvaluateJob, PredictJob, TrainJob
from prefect_finetune.spec.labelling import Labelling, labelling_path
from prefect_finetune.spec.outcome import Outcome, Promotion
from prefect_finetune.spec.parameters import Tuning
from prefect_finetune.spec.records import Section, SuspectRow, Verdict
from prefect_finetune.spec.references import DatasetRef, EvaluationRef, OwnScore, Reference, free_names
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.own_metrics import own_metrics
from prefect_finetune.tasks.predict import deliver

_ROLES = {TrainJob: "base_model", EvaluateJob: "scored_model", PredictJob: "used_model"}
"""What a run's result calls its job's model."""


def _drawn(store: Store, artifact: Artifact, draw: Callable[[], Iterable[Section]]) -> list[Section]:
    """Drawing takes longer than all else in a cached run, so it is done once."""
    return cached_note(store, artifact.path, "exhibits", lambda: list(draw()), list[Section])


def _log_changes(run: ModelRun) -> dict[str, str]:
    history = RunHistory(run.store.opened, run.parameters, run.job.dataset, run.job.model)
    changes = history.changes()
    for part, change in changes.items():
        log(f"The {part} has changed since the run {history.since}: {change}.")
    if history.since and not (changes or run.attempts):
        log(f"Neither the data nor the model has changed since the run {history.since}, so no machine starts.")
    history.record(flow_run.name)
    return changes


def _suspects(store: Store, dataset: DatasetRef, evaluation: Artifact) -> list[SuspectRow]:
    def make() -> list[SuspectRow]:
        suspects = kind_of(dataset.info.task).suspect_rows(store, evaluation)
        found = []
        for split in dict.fromkeys(each.split for each in suspects):
            rows = [each for each in suspects if each.split == split]
            places = places_of(store, dataset, split, [each.position for each in rows])
            found += [each.model_copy(update=place) for each, place in zip(rows, places, strict=True)]
        return found

    return cached_note(store, evaluation.path, f"suspects-{dataset.lines}", make, list[SuspectRow])


def _add_own_metrics(result: RunResult, run: ModelRun, evaluation: Artifact) -> None:
    store = run.store.opened
    for metric in own_metrics(run.parameters, store, run.job.dataset).values():
        judged = isinstance(metric.function, Judge)
        for given, splits in own_scores(store, evaluation, metric, run.execution.refresh).items():
            (name,) = free_names([given], [name for figures in result.metrics.values() for name in figures])
            rows = {split: each.rows for split, each in splits.items()}
            result.own_metrics |= {name: OwnMetricResult(source=metric.source, rows=rows, model_labelled=judged)}
            for split, found in splits.items():
                _add_own_score(result, split, name, found)


def _add_own_score(result: RunResult, split: str, name: str, found: OwnScore) -> None:
    result.metrics[split][name] = found.score
    result.intervals[split][name] = found.interval
    if rival := found.baseline:
        result.baseline[split][name] = rival.score
        if not kind_of(result.dataset.task).scored_beside_base:
            result.tfidf[split][name] = rival


def _add_guard(result: RunResult, run: ModelRun, scores: EvaluationRef) -> None:
    """Its rows are shown as one more split."""
    assert run.guard
    store = run.store.opened
    guard = Guard(store.load(f"evaluations/{scores.id}"), run.parameters.part(Guarding).allowed_loss)
    split = str(run.guard.info.decision_split)
    result.metrics = result.metrics | {GUARD: scores.metrics[split]}
    result.intervals = result.intervals | {GUARD: intervals_of(store, guard.evaluation)[split]}
    if scores.baseline:
        result.baseline = result.baseline | {GUARD: scores.baseline[split]}
    if left_out := run.guard.left_out.get(split):
        result.rows_left_out = result.rows_left_out | {GUARD: left_out}
    if harm := guard.harm(store, run.parameters.part(Promotion).promote_confidence):
        result.warnings = result.warnings | {"Worse on the guard rows": f"This model has forgotten: {harm}."}


def _asked_metrics(run: ModelRun) -> list[str]:
    asked = run.parameters.part(Promotion).promote_metric or run.parameters.part(Tuning).keep_metric
    favoured = kind_of(run.job.dataset.info.task).favoured_metrics(run.parameters)
    return [*favoured, *([asked.rpartition(":")[2]] if asked else [])]


def _add_scores(result: RunResult, store: Store, evaluation: Artifact) -> None:
    """Add an evaluation's splits to those that the result has."""
    scores = evaluation.as_evaluation
    baseline = deepcopy(scores.baseline)
    result.metrics = result.metrics | deepcopy(scores.metrics)
    result.intervals = result.intervals | intervals_of(store, evaluation)
    tfidf = tfidf_scores(store, evaluation)
    if tfidf:
        result.tfidf = result.tfidf | tfidf
    if tfidf and not kind_of(scores.task).scored_beside_base:
        result.constant_baseline = result.constant_baseline | baseline
        baseline = {split: {name: each.score for name, each in tfidf[split].items()} for split in tfidf}
    result.baseline = result.baseline | baseline
    for title, leads in rival_scores(store, evaluation).items():
        setattr(result, title, getattr(result, title) | leads)


def _add_evaluation(result: RunResult, run: ModelRun, evaluation: EvaluationRef) -> list[Section]:
    dataset = run.job.dataset
    store = run.store.opened
    kind = kind_of(dataset.info.task)
    artifact = store.load(f"evaluations/{evaluation.id}")
    result.evaluation = EvaluationResult(
        **evaluation.brief(),
        rows=evaluation.predictions,
        precision=evaluation.precision,
        scored_rows=scored_rows(store, dataset, artifact),
    )
    _add_scores(result, store, artifact)
    model = store.peek(f"models/{artifact.as_evaluation.model}")
    if abstention := abstention_of(model, ScoredSplit(store, artifact)) if model else None:
        result.abstention = abstention
    if labelling := store.read_as(labelling_path(dataset.id), Labelling):
        result.labelling = labelling.model_copy(update={"guesses": []})
    _add_own_metrics(result, run, artifact)
    result.rows_left_out = evaluation.rows_left_out
    result.findings = evaluation.findings
    result.warnings = dict(evaluation.warnings)
    for metric in _asked_metrics(run):
        rival = result.tfidf.get(str(dataset.info.decision_split), {}).get(metric)
        result.warnings |= loss_to(kind.tfidf_title, rival, metric)
    for name, value in kind.result_fields(store, artifact).items():
        setattr(result, name, value)
    sections = _drawn(store, artifact, lambda: kind.sections(store, artifact))
    sections = [*sections, *kind.placed_sections(store, artifact, partial(places_of, store, dataset))]
    if json_fields.NAME in result.own_metrics:
        sections += fields_sections(ScoredSplit(store, artifact))
    result.suspect_rows = _suspects(store, dataset, artifact)
    return [*sections, suspects_section(result.suspect_rows)] if result.suspect_rows else sections


def _origin(job: TrainJob | EvaluateJob | PredictJob) -> dict[str, str]:
    commit = hub_commit(job.model.version)
    model = job.model.name + (f" at commit {commit[:12]}" if commit else "")
    lines = {"Data": job.dataset.source} | job.extras.described
    if not isinstance(job, TrainJob):
        return lines | {"Model used": model}
    recipe = job.recipe.model_dump(exclude={"epochs"} if job.recipe.max_steps else None, exclude_none=True)
    return lines | {"Base model": model, "Recipe": show_values(recipe)}


@step("report")
def report(
    run: ModelRun, results: Results, verdict: Verdict | None = None, output: Destination | None = None
) -> RunResult:
    job = run.job
    store = run.store.opened
    sections = []
    result = RunResult(run=flow_run.name, dataset=DatasetResult.of(job.dataset), attempts=run.attempts, spend=run.spend)
    setattr(result, _ROLES[type(job)], {"name": job.model.name, "version": job.model.version})
    name_output(result, results.main_output, run.parameters.part(Outcome).tag, store)
    if model := results.model:
        result.model = Reference(**model.brief())
        result.training = model.training
        result.changes = _log_changes(run)
        artifact = store.load(f"models/{model.id}")
        sections += _drawn(store, artifact, lambda: [loss_section(store, artifact)])
    if results.evaluation:
        sections += _add_evaluation(result, run, results.evaluation)
    if results.guard:
        _add_guard(result, run, results.guard)
    if results.cross_validation:
        _add_scores(result, store, store.load(f"evaluations/{results.cross_validation.id}"))
    if rows := result.table():
        beside = kind_of(result.dataset.task).baseline_description
        sections.insert(0, Section(key="metrics", description=f"Scores, beside {beside}", format="table", data=rows))
    if verdict:
        result.promotion = verdict
        sections.insert(0, verdict_section(verdict))
    if predictions := results.predictions:
        guarded = deliver(predictions, output, run.store) if output else 0
        place = output.place if output else None
        result.predictions = PredictionsResult(
            **predictions.model_dump(exclude={"drift"}), output=place, guarded_cells=guarded
        )
        if drift := predictions.drift:
            result.drift = drift
            sections += _drawn(store, store.load(f"predictions/{predictions.id}"), lambda: drift_sections(drift))
    if results.review:
        result.review = results.review
    if run.advice:
        result.choices = run.advice.choices
        result.command = run.advice.command
        rows = [
            {"parameter": each.name, "value": show_value(each.value), "reason": each.reason} for each in result.choices
        ]
        sections.append(
            Section(key="choices", description="What was chosen, and why", format="markdown", data=table(rows))
        )
    for warning in result.warnings.values():
        log(warning, logging.WARNING)
    publish(result, sections, store, _origin(run.job))
    return result
