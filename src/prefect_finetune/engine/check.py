"""The check job: what would fail on a GPU machine fails here first, on a CPU and without weights."""

from pathlib import Path
from typing import Any

from prefect_finetune.engine.model import ModelFiles
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.tokens import stored_tokens
from prefect_finetune.spec.jobs import CheckJob
from prefect_finetune.spec.references import Workload, is_weights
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
        files.outputs_for(files.widened(info, job.scoring), job.scoring)
    counts = stored_tokens(store, job.dataset, files, max_length, session).details
    return Workload(
        parameters=files.count_parameters(embeddings=True),
        active_parameters=files.count_parameters(embeddings=False),
        tokens_per_row=round(sum(c["tokens"] for c in counts.values()) / sum(s.rows for s in info.splits.values()), 1),
        max_length=max_length,
        cut={split: count["cut"] for split, count in counts.items()},
    ).model_dump()
