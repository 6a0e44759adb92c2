"""Running an engine job from inside a task."""

import threading
import time
from typing import Any

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import FinetuneError, Interrupted, LimitReached
from prefect_finetune.launch import run_engine
from prefect_finetune.spec.jobs import Job
from prefect_finetune.tasks.monitor import Monitor


def run_job(
    title: str, job: Job, store: FinetuneStore, lock_lost: threading.Event | None = None, stop_at: float | None = None
) -> dict[str, Any]:
    def reason_to_stop() -> FinetuneError | None:
        if stop_at is not None and time.time() >= stop_at:
            return LimitReached("The run has used up its time.")
        if lock_lost and lock_lost.is_set():
            return Interrupted("Another run took this work over while the store was out of reach. Run again.")
        return None

    with Monitor(title) as monitor:
        return run_engine(job, monitor, store.access.to_environment(), reason_to_stop)
