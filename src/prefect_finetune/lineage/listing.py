"""A page of the store's contents. Only that page's manifests are read, so a large store lists quickly."""

from collections.abc import Sequence

from pydantic import Field

from prefect_finetune.formatting import describe_rows
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.notes import evaluations_of, in_threads, read_notes, read_tags
from prefect_finetune.spec.records import StoredVerdict
from prefect_finetune.spec.references import Record
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import MANIFEST
from prefect_finetune.store.tags import Tag


class Headline(Record):
    split: str
    metric: str
    value: int | float | None


class Outline(Record):
    """What an artifact is, in a line. One with a damaged manifest has only the fields without a default."""

    type: str = Field(alias="kind")
    id: str
    about: str
    tags: list[str]
    uri: str = ""
    created: str = ""
    bytes: int = 0
    run: str | None = None
    score: Headline | None = None
    verdicts: list[StoredVerdict] = Field(default_factory=list)
    withdrawn_from: list[str] = Field(default_factory=list)
    """The tags whose move to it was undone."""


class Page(Record):
    store: str
    total: int
    page: int
    artifacts: list[Outline]
    damaged: list[str]
    """What is wrong with the tags that cannot be read."""


def _names_for(path: str, tags: dict[str, Tag]) -> list[str]:
    return [name for name, tag in tags.items() if tag.artifact == path]


def _headline(evaluation: Artifact) -> Headline | None:
    scored = evaluation.as_evaluation
    for split, figures in scored.metrics.items():
        metric, *_ = kind_of(scored.task).shown_metrics(figures)
        return Headline(split=split, metric=metric, value=figures[metric])
    return None


def _about(artifact: Artifact) -> str:
    if artifact.type == "model":
        model = artifact.as_model
        return f"{model.base_model_name} on {model.task}" + (" (LoRA)" if model.is_adapter else "")
    if artifact.type == "dataset":
        info = artifact.as_dataset.info
        return f"{info.task}: {describe_rows(info.split_rows)}"
    if artifact.type == "export":
        export = artifact.as_export
        quantize = "" if export.quantize == "none" else f" {export.quantize}"
        return f"model {export.model[:12]} as {export.format}{quantize}"
    outputs = artifact.as_evaluation if artifact.type == "evaluation" else artifact.as_predictions
    return f"model {outputs.model[:12]} on dataset {outputs.dataset[:12]}"


def outline(store: Store, artifact: Artifact, tags: dict[str, Tag]) -> Outline:
    notes = read_notes(store, artifact.path)
    evaluations = evaluations_of(store, artifact, notes)
    return Outline(
        type=artifact.type,
        id=artifact.id,
        about=_about(artifact),
        tags=_names_for(artifact.path, tags),
        withdrawn_from=[name for name, tag in tags.items() if tag.was_undone_from(artifact.path)],
        uri=artifact.uri,
        created=artifact.manifest.created.isoformat(),
        bytes=sum(entry.size for entry in artifact.manifest.files.values()),
        run=notes.run_of(artifact),
        score=_headline(evaluations[0]) if evaluations else None,
        verdicts=notes.verdicts,
    )


def list_page(store: Store, types: Sequence[str], limit: int, page: int) -> Page:
    """Return one page of artifacts, newest first. Pages count from 1."""
    written = {}
    for artifact_type in types:
        for file, entry in store.backend.listing(f"{artifact_type}s").items():
            artifact_id, _, name = file.partition("/")
            if name == MANIFEST:
                written[f"{artifact_type}s/{artifact_id}"] = entry.modified
    newest_first = sorted(written, key=written.__getitem__, reverse=True)
    tags, damaged = read_tags(store)

    def read(path: str) -> Outline:
        if artifact := store.peek(path):
            return outline(store, artifact, tags)
        artifact_type, _, artifact_id = path.partition("s/")
        about = "damaged: no valid manifest"
        return Outline(type=artifact_type, id=artifact_id, about=about, tags=_names_for(path, tags))

    artifacts = in_threads(read, newest_first[(page - 1) * limit : page * limit])
    return Page(store=store.uri, total=len(written), page=page, artifacts=artifacts, damaged=list(damaged.values()))
