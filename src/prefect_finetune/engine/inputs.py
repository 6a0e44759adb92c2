"""Bringing a job's dataset, tokens and model from the store to this machine, once for all its ranks."""

from dataclasses import dataclass
from pathlib import Path

from accelerate import Accelerator

from prefect_finetune.engine.model import ModelFiles
from prefect_finetune.engine.rows import Rows
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.tokens import stored_tokens
from prefect_finetune.spec.jobs import Job
from prefect_finetune.spec.references import Objective
from prefect_finetune.store import Store


@dataclass(frozen=True)
class Inputs:
    dataset: Path
    tokens: Path
    files: ModelFiles

    def rows(self, split: str, objective: Objective) -> Rows:
        return Rows(self.dataset, self.tokens, split, objective, self.files.tokenizer)


def fetch_inputs(job: Job, max_length: int | None, store: Store, session: Session, accelerator: Accelerator) -> Inputs:
    dataset, tokens = session.folder / "dataset", session.folder / "tokens"
    model = Path(job.model.folder or session.folder / "model")
    if accelerator.is_local_main_process:
        store.fetch(store.load(f"datasets/{job.dataset.id}"), dataset)
        if job.model.artifact and not job.model.folder:
            store.fetch(store.load(job.model.artifact), model)
    accelerator.wait_for_everyone()
    files = ModelFiles(job.model, model)
    length = files.length(max_length, job.dataset.info)
    if accelerator.is_local_main_process:
        store.fetch(stored_tokens(store, job.dataset, files, length, session), tokens)
    accelerator.wait_for_everyone()
    return Inputs(dataset, tokens, files)
