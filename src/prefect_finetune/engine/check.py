"""The check job: what would fail on a GPU machine fails here first, on a CPU and without weights."""

from pathlib import Path
from typing import Any

from prefect_finetune.engine.model import ModelFiles
from prefect_finetune.engine.rows import Rows
from prefect_finetune.engine.session import Session
from prefect_finetune.spec.jobs import CheckJob
from prefect_finetune.spec.references import is_weights
from prefect_finetune.store import open_store


def run(job: CheckJob, session: Session) -> dict[str, Any]:
    store, info = open_store(job.store), job.dataset.info
    folder = Path(job.model.folder or session.folder / "model")
    if job.model.artifact and not job.model.folder:
        artifact = store.load(job.model.artifact)
        store.fetch(artifact, folder, [name for name in artifact.manifest.files if not is_weights(name)])
    files = ModelFiles(job.model, folder)
    max_length = files.length(job.scoring.max_length or job.model.max_length, info)
    if job.needs_head:
        files.outputs_for(info, job.scoring)
    split = next(iter(info.splits))
    dataset = store.fetch(store.load(f"datasets/{job.dataset.id}"), session.folder / "dataset", [f"{split}.parquet"])
    sample = Rows(dataset, split, info, files.tokenizer, max_length, chunks=5)
    return files.workload(sample.lengths).model_dump()
