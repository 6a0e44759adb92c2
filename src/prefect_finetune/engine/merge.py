"""The merge job: an adapter and its base become one model."""

from pathlib import Path
from typing import Any

from prefect_finetune.engine.inputs import fetch_model, open_model
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy.replicated import DTYPES
from prefect_finetune.spec.jobs import MergeJob
from prefect_finetune.store import open_store


def run(job: MergeJob, session: Session) -> dict[str, Any]:
    fetch_model(job.model, open_store(job.store), session)
    files = open_model(job.model, job.task, session)
    dtype = DTYPES[job.dtype] if job.dtype else files.base_dtype()
    files.merged_network().to(dtype).save_pretrained(job.folder)
    files.save_beside_weights(Path(job.folder))
    return {}
