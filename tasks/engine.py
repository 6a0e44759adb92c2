"""Running an engine job from inside a task."""

import threading
from typing import Any

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import Interrupted
from prefect_finetune.launch import run_engine
from prefect_finetune.spec.jobs import Job
from prefect_finetune.tasks.monitor import Monitor


def run_job(title: str, job: Job, store: FinetuneStore, lock_lost: threading.Event | None = None) -> dict[str, Any]:
    def reason_to_stop() -> Interrupted | None:
        if lock_lost and lock_lost.is_set():
            return Interrupted("Another run took this work over while the store was out of reach. Run again.")
        return None

    with Monitor(title) as monitor:
        return run_engine(job, monitor, store.access.to_environment(), reason_to_stop)
