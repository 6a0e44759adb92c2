"""The export task: convert a stored model on this machine, and keep the result if it scores as the model does."""

import logging
import tempfile
from pathlib import Path

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.exports.scores import held_out_rows, paired_scores, require_faithful
from prefect_finetune.exports.tools import gguf_converter, require_installed, settled
from prefect_finetune.keys import export_key
from prefect_finetune.kinds import kind_of
from prefect_finetune.launch.hardware import ram_mib
from prefect_finetune.lineage.notes import add_notes
from prefect_finetune.report.progress import log
from prefect_finetune.spec.exports import Exporting, ExportRef, ExportScores
from prefect_finetune.spec.jobs import Execution, ExportJob, Hardware, Key
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.store import Artifact, open_store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import point
from prefect_finetune.tasks.base import find_or_make, step
from prefect_finetune.tasks.engine import run_job


def _scores_path(export: Artifact, key: Key) -> str:
    """Not in the manifest, since the same files can be scored on more rows or fewer."""
    return f"notes/{export.path}/{key.digest}.json"


@step("export")
def export(source: ModelSource, exporting: Exporting, store: FinetuneStore, refresh: bool = False) -> ExportRef:
    model = store.opened.load(str(source.artifact))
    options = settled(exporting, kind_of(model.details["task"]))

    def make(key: Key, _: object) -> Artifact:
        require_installed(str(options.format))
        converter = str(gguf_converter(log)) if options.format == "gguf" else None
        with tempfile.TemporaryDirectory() as folder:
            rows = held_out_rows(store.opened, model, options.rows, scratch := open_store(f"{folder}/store"))
            fields = {"exporting": options, "converter": converter, "hardware": Hardware(ram_mib=ram_mib())}
            found = run_job(
                "export", ExportJob(store=store.uri, model=source, dataset=rows, folder=folder, **fields), store
            )
            scores = paired_scores(scratch, rows, Path(folder), found)
            require_faithful(scores, options)
            details = {"model": model.id, "dataset": model.details["dataset"], "scores": scores.model_dump()}
            details |= options.model_dump(include={"format", "quantize"})
            artifact = store.opened.publish("export", files_in(Path(folder, "files")), details)
        store.opened.write_record(_scores_path(artifact, key), scores.model_dump())
        add_notes(store.opened, model.path, export=artifact.id)
        point(store.opened, key, artifact)
        return artifact

    key, hit = export_key(source, options), "this model was already exported in this way."
    artifact, cached = find_or_make(store.opened, key, make, lambda _: hit, Execution(refresh=refresh))
    scores = ExportScores.model_validate(
        store.opened.read_record(_scores_path(artifact, key)) or artifact.details["scores"]
    )
    require_faithful(scores, options)
    if scores.rows_changed and options.format == "gguf":
        differing = f"{scores.rows_changed:,} of {scores.rows:,} rows"
        log(
            f"llama.cpp gives {differing} other prompt tokens than training did. The score includes that.",
            logging.WARNING,
        )
    found = options.model_dump(include={"format", "quantize"})
    return ExportRef(id=artifact.id, uri=artifact.uri, cached=cached, scores=scores, **found)
