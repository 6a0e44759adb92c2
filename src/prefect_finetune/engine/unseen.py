"""A trained network's answers on training rows that it has not learned: those of a fold, or those set aside."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.loop import Loop
from prefect_finetune.scores.abstention import fit_threshold
from prefect_finetune.spec.folds import ANSWERS_FILE, folds_of
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.results import Stored
from prefect_finetune.store import Store
from prefect_finetune.store.artifacts import fetched
from prefect_finetune.store.index import point


def rows_of_fold(job: TrainJob, inputs: Inputs) -> Indices:
    if job.fold is None:
        return np.zeros(0, np.int64)
    return np.flatnonzero(folds_of(inputs.dataset, job.dataset.info) == job.fold)


def _answers(loop: Loop, rows: Indices) -> Any:
    return loop.model.answers(loop.strategy, loop.train, rows).append_column("position", pa.array(rows))


def publish_fold(loop: Loop, inputs: Inputs, store: Store) -> Stored | None:
    """Every rank must call this."""
    answers = _answers(loop, rows_of_fold(loop.job, inputs))
    if not loop.accelerator.is_main_process:
        return None
    file = loop.session.folder / ANSWERS_FILE
    pq.write_table(answers, file)
    artifact = store.publish("encoding", {ANSWERS_FILE: file}, {})
    point(store, loop.job.key, artifact, loop.job.run_id)
    loop.checkpointer.checkpoints.clear()
    return Stored(path=artifact.path, id=artifact.id)


def _stored_answers(store: Store, path: str) -> Any:
    with fetched(store, store.load(path), ANSWERS_FILE) as file:
        return pq.read_table(file)


def find_threshold(loop: Loop, target: float, store: Store) -> float:
    """Every rank must call this. A repeated row counts once."""
    folds = [_stored_answers(store, path) for path in loop.job.folds]
    answers = pa.concat_tables(folds) if folds else _answers(loop, loop.set_aside)
    _, firsts = np.unique(loop.train.fingerprints()[answers["position"].to_numpy()], return_index=True)
    answers = answers.take(firsts)
    threshold = fit_threshold(answers["confidence"].to_numpy(), answers["is_right"].to_numpy(), target)
    rows = f"{len(answers):,} {'cross-validated' if folds else 'set-aside'} rows"
    loop.session.note(f"For an accuracy of {target:g}, {rows} ask for a confidence of {threshold:.4f}.")
    return threshold
