"""The export task: convert a stored model on this machine, and keep the result if it scores as the model does."""

import logging
import tempfile
from pathlib import Path

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import InputError
from prefect_finetune.exports.scores import held_out_rows, paired_scores, require_faithful
from prefect_finetune.exports.tools import gguf_converter, require_installed, settled
from prefect_finetune.keys import export_key
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.notes import add_notes
from prefect_finetune.nodes.local import Nodes
from prefect_finetune.report.progress import log
from prefect_finetune.spec.exports import Exported, Exporting, ExportRef, ExportScores
from prefect_finetune.spec.jobs import Execution, ExportJob, Key
from prefect_finetune.spec.manifests import ExportDetails
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.store import Artifact, open_store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import point
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.cache import cache_entry


def _scores_path(export: Artifact, key: Key) -> str:
    """Not in the manifest, since the same files can be scored on more rows or fewer."""
    return f"notes/{export.path}/{key.digest}.json"


def _convert(
    source: ModelSource, model: Artifact, dataset_id: str, options: Exporting, key: Key, store: FinetuneStore
) -> Artifact:
    require_installed(str(options.format))
    converter = str(gguf_converter(log)) if options.format == "gguf" else None
    with tempfile.TemporaryDirectory() as folder:
        scratch = open_store(f"{folder}/store")
        rows = held_out_rows(store.opened, dataset_id, options.rows, scratch)
        job = ExportJob(
            store=store.uri, model=source, dataset=rows, folder=folder, exporting=options, converter=converter
        )
        found = Nodes(store).launch("export", job, Exported)
        scores = paired_scores(scratch, rows, Path(folder), found, model.as_model.min_confidence)
        require_faithful(scores, options)
        details = ExportDetails(
            model=model.id,
            dataset=model.as_model.dataset,
            scores=scores,
            format=options.format,
            quantize=options.quantize,
        )
        artifact = store.opened.publish("export", files_in(Path(folder, "files")), details)
    store.opened.write_record(_scores_path(artifact, key), scores.model_dump())
    add_notes(store.opened, model.path, export=artifact.id)
    point(store.opened, key, artifact)
    return artifact


@step("export")
def export(
    source: ModelSource,
    exporting: Exporting,
    store: FinetuneStore,
    refresh: bool = False,
    rows: DatasetRef | None = None,
) -> ExportRef:
    """It is scored on `rows`, or else on those that the model was scored on."""
    model = store.opened.load(str(source.artifact))
    kind = kind_of(model.as_model.task)
    if rows and kind_of(rows.info.task).pipeline != kind.pipeline:
        raise InputError(f"data: it holds {kind_of(rows.info.task).holds}, which {kind.model_noun} is not scored on.")
    options = settled(exporting, kind)
    key = export_key(source, options, rows.id if rows else None)
    dataset_id = rows.id if rows else model.as_model.dataset
    hit = "this model was already exported in this way."
    with cache_entry(store.opened, key, lambda _: hit, Execution(refresh=refresh)) as entry:
        artifact = entry.artifact or _convert(source, model, dataset_id, options, key, store)
    scores = ExportScores.model_validate(
        store.opened.read_record(_scores_path(artifact, key)) or artifact.as_export.scores
    )
    require_faithful(scores, options)
    if scores.rows_changed and options.format == "gguf":
        differing = f"{scores.rows_changed:,} of {scores.rows:,} rows"
        log(
            f"llama.cpp gives {differing} other prompt tokens than training did. The score includes that.",
            logging.WARNING,
        )
    found = options.model_dump(include={"format", "quantize"})
    return ExportRef(id=artifact.id, uri=artifact.uri, cached=entry.cached, scores=scores, **found)
