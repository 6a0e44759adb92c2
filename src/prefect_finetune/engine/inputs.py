"""Bringing a job's dataset and model from the store to this machine, once for all its ranks."""

from pathlib import Path

from accelerate import Accelerator

from prefect_finetune.engine.model import ModelFiles
from prefect_finetune.spec.jobs import Job
from prefect_finetune.store import Store


def fetch_inputs(job: Job, store: Store, folder: Path, accelerator: Accelerator) -> tuple[Path, ModelFiles]:
    dataset, model = folder / "dataset", Path(job.model.folder or folder / "model")
    if accelerator.is_local_main_process:
        store.fetch(store.load(f"datasets/{job.dataset.id}"), dataset)
        if job.model.artifact and not job.model.folder:
            store.fetch(store.load(job.model.artifact), model)
    accelerator.wait_for_everyone()
    return dataset, ModelFiles(job.model, model)
