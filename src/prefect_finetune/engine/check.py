"""The check job: what would fail on a GPU machine fails here first, on a CPU and without weights."""

from pathlib import Path
from typing import Any

from prefect_finetune.engine.model import ModelFiles
from prefect_finetune.engine.session import Session
from prefect_finetune.spec.jobs import CheckJob
from prefect_finetune.spec.references import is_weights
from prefect_finetune.store import open_store


def run(job: CheckJob, session: Session) -> dict[str, Any]:
    folder = Path(job.model.folder or session.folder / "model")
    if job.model.artifact and not job.model.folder:
        store = open_store(job.store)
        artifact = store.load(job.model.artifact)
        store.fetch(artifact, folder, [name for name in artifact.manifest.files if not is_weights(name)])
    files = ModelFiles(job.model, folder)
    files.length(job.scoring.max_length, job.dataset.info)
    if job.needs_head:
        files.outputs_for(job.dataset.info, job.scoring)
    return {}
