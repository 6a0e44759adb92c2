"""All that is known of one artifact."""

import re
from contextlib import suppress
from typing import Any, get_args

from pydantic import Field

from prefect_finetune.errors import DamagedArtifact
from prefect_finetune.formatting import run_command
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.baselines import known_rivals, known_tfidf, scored_splits
from prefect_finetune.lineage.listing import Outline, outline
from prefect_finetune.lineage.notes import FirstRun, evaluations_of, read_notes, read_tags
from prefect_finetune.spec.fields import is_tag
from prefect_finetune.spec.manifests import BaseDetails, ExportDetails, ModelDetails
from prefect_finetune.spec.plans import Spend
from prefect_finetune.spec.reading import GlueTask
from prefect_finetune.spec.references import Intervals, Record, Rivals, Scores, Training
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note
from prefect_finetune.store.index import resolve
from prefect_finetune.store.tags import Move, read_tag

_UNCHECKED = {
    "earlier version": "These scores are from before 0.5.0, and may be too good. evaluate/model scores the model again."
}


class DatasetSummary(Record):
    """It has only the id if the dataset is gone."""

    id: str
    source: str | None = None
    rows: dict[str, int] = Field(default_factory=dict)
    labels: list[str] | None = None


class EvaluationSummary(Record):
    evaluation: str
    dataset: str
    task: str
    metrics: Scores
    intervals: Intervals
    baseline: Scores
    tfidf: Rivals
    rivals: dict[str, Rivals]
    """The probe and the teacher, if there are any."""
    warnings: dict[str, str]
    findings: dict[str, str]


class ExportSummary(Record):
    id: str
    format: str
    quantize: str


class Description(Outline):
    run_id: str | None
    spend: Spend | None
    dataset: DatasetSummary
    scores: list[EvaluationSummary]
    export: ExportDetails | None = None
    history: list[Move] = Field(default_factory=list)
    """The moves of the tag by which it was asked for."""


class ModelDescription(Description):
    task: str
    base_model: BaseDetails
    recipe: dict[str, Any]
    packages: dict[str, str]
    training: Training
    min_confidence: float | None
    hardware: str
    exports: list[ExportSummary]
    command: str
    """The one that trains it again."""


def intervals_of(store: Store, evaluation: Artifact, remember: bool = True) -> Intervals:
    """A command that only reads does not `remember`, so it needs no write access."""

    def make() -> Intervals:
        return {
            split.name: {metric: split.interval(metric, split.outcomes(metric)) for metric in split.metrics}
            for split in scored_splits(store, evaluation)
        }

    return cached_note(store, evaluation.path, "intervals", make, write=remember)


def hub_commit(version: str) -> str | None:
    """A folder's digest and an artifact's id have other lengths."""
    return version if re.fullmatch(r"[0-9a-f]{40}", version) else None


def _reproduction(model: ModelDetails, trust_remote_code: bool) -> str:
    kind = kind_of(model.task)
    is_glue = model.task in get_args(GlueTask)
    deployment = "glue" if is_glue else kind.task
    values = {
        "task": model.task if is_glue else None,
        "data": f"@{model.dataset}",
        "model": model.base_model_name,
        "revision": hub_commit(model.base_model),
        "trust_remote_code": trust_remote_code or None,
    }
    defaults = {name: field.default for name, field in kind.forms[deployment].model_fields.items()}
    values |= {name: value for name, value in model.recipe.items() if value != defaults.get(name)}
    if model.recipe["max_steps"]:
        values["epochs"] = None
    return run_command(deployment, {name: value for name, value in values.items() if value is not None})


def _summarise_dataset(store: Store, dataset_id: str) -> DatasetSummary:
    artifact = store.peek(f"datasets/{dataset_id}")
    if artifact is None:
        return DatasetSummary(id=dataset_id)
    dataset = artifact.as_dataset
    return DatasetSummary(
        id=dataset_id, source=dataset.source, rows=dataset.info.split_rows, labels=dataset.info.labels
    )


def _summarise_evaluation(store: Store, evaluation: Artifact) -> EvaluationSummary:
    intervals = Intervals()
    with suppress(DamagedArtifact):  # the figures stand in the manifest; only the intervals need the rows
        intervals = intervals_of(store, evaluation, remember=False)
    scored = evaluation.as_evaluation
    notes = read_notes(store, evaluation.path)
    return EvaluationSummary(
        evaluation=evaluation.id,
        dataset=scored.dataset,
        task=scored.task,
        metrics=scored.metrics,
        intervals=intervals,
        baseline=scored.baseline,
        tfidf=known_tfidf(store, evaluation),
        rivals=known_rivals(store, evaluation),
        warnings=notes.warnings,
        findings=_UNCHECKED if notes.findings is None else notes.findings,
    )


def describe(store: Store, artifact: Artifact) -> Description:
    notes = read_notes(store, artifact.path)
    first_run = notes.first_run or FirstRun()
    tags, _ = read_tags(store)
    shared = dict(
        outline(store, artifact, tags),
        run_id=first_run.run_id,
        spend=first_run.spend,
        dataset=_summarise_dataset(store, artifact.dataset_id or artifact.id),
        scores=[_summarise_evaluation(store, each) for each in evaluations_of(store, artifact, notes)],
    )
    if artifact.type == "export":
        return Description(**shared, export=artifact.as_export)
    if artifact.type != "model":
        return Description(**shared)

    model = artifact.as_model
    exports = filter(None, (store.peek(f"exports/{each}") for each in notes.exports))
    return ModelDescription(
        **shared,
        task=model.task,
        base_model=BaseDetails(name=model.base_model_name, version=model.base_model),
        recipe=model.recipe,
        packages=model.packages,
        training=model.training,
        min_confidence=model.min_confidence,
        hardware=model.training.hardware,
        exports=[ExportSummary(id=e.id, format=e.as_export.format, quantize=e.as_export.quantize) for e in exports],
        command=_reproduction(model, first_run.trust_remote_code),
    )


def describe_reference(store: Store, reference: str) -> Description:
    """Describe what a reference stands for, with the moves of a tag."""
    description = describe(store, resolve(store, reference))
    name = reference.removeprefix("@")
    history = read_tag(store, name).history if is_tag(name) else []
    return description.model_copy(update={"history": history})
