"""The check job: what would fail on a GPU machine fails here first, on a CPU and without weights."""

from typing import Any

from prefect_finetune.engine import lora
from prefect_finetune.engine.inputs import fetch_model, open_model, stored_tokens
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.workload import COUNTS_FILE, measure
from prefect_finetune.spec.jobs import CheckJob
from prefect_finetune.store import open_store


def run(job: CheckJob, session: Session) -> dict[str, Any]:
    store, info = open_store(job.store), job.dataset.info
    fetch_model(job.model, store, session, weights=False)
    files = open_model(job.model, info.is_chat, session)
    files.require_fit(job)
    if job.recipe:
        lora.targets_of(files.skeleton, job.recipe.lora_targets)
    max_length = files.length(job.max_length, info)
    tokens = stored_tokens(store, job.dataset, files, max_length, session)
    names = [COUNTS_FILE, *(f"{split}-lengths" for split in info.splits)]
    return measure(
        files, info, store.fetch(tokens, session.folder / "tokens", names), max_length, job.recipe
    ).model_dump()
