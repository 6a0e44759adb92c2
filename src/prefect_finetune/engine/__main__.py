"""One rank's process: read the job, run it, and report how it ended."""

import gc
import os
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from prefect_finetune.engine.fetching import fetch_models
from prefect_finetune.engine.forking import next_job
from prefect_finetune.engine.session import Session
from prefect_finetune.errors import EngineCrash, FinetuneError, OutOfMemory, is_out_of_memory, naming_full_disks
from prefect_finetune.spec.jobs import JOB, Done, EvaluateJob, Failure, Job, PredictJob, TrainJob
from prefect_finetune.spec.references import Record
from prefect_finetune.store import open_store


@contextmanager
def _fetching_meanwhile(job: Job, session: Session) -> Iterator[None]:
    if session.local_rank or not isinstance(job, TrainJob | EvaluateJob | PredictJob):
        yield
        return
    with ThreadPoolExecutor(1) as thread:
        fetched = thread.submit(fetch_models, job, open_store(job.store), session)
        yield
        fetched.result()


def _run(job: Job, session: Session) -> Record | None:
    # These imports make millions of objects and no garbage; collecting meanwhile only costs time.
    gc.disable()
    with _fetching_meanwhile(job, session):
        module = import_module(f"prefect_finetune.engine.{job.action}")
        from prefect_finetune.engine.strategy import ranks
    gc.freeze()
    gc.enable()
    result: Record | None = module.run(job, session)
    ranks.leave()
    return result


def describe(error: Exception) -> Failure:
    if isinstance(error, FinetuneError):
        return Failure.of(error)
    known: FinetuneError = EngineCrash(f"The engine failed with {type(error).__name__}: {error}")
    if is_out_of_memory(error):
        known = OutOfMemory("The engine ran out of memory.")
    return Failure.of(known).model_copy(update={"traceback": "".join(traceback.format_exception(error))})


def main() -> None:
    job_file = Path(sys.argv[1]) if sys.argv[1:] else next_job()
    job = JOB.validate_json(job_file.read_bytes())
    session = Session.attach(job_file.parent)
    try:
        with naming_full_disks(f"the working folder, {session.folder} (TMPDIR moves it)"):
            result = _run(job, session)
    except Exception as error:
        session.send(describe(error))
        os._exit(1)  # an orderly exit could wait for ranks that are stuck in a collective
    session.report(Done.of(result))
    os._exit(0)


if __name__ == "__main__":
    main()
