"""The predict job: run a model over rows, a shard at a time. Finished shards are kept, so it resumes."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import fetch_inputs
from prefect_finetune.engine.objectives import part_of
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import ranks
from prefect_finetune.spec.jobs import PredictJob
from prefect_finetune.spec.references import INPUT_FILE, PREDICTIONS_FILE, ModelSource, free_names
from prefect_finetune.store import open_store
from prefect_finetune.store.checkpoints import Shards
from prefect_finetune.store.index import point


class Predictor(Protocol):
    shard_rows: int
    """For each rank."""
    outputs_per_row: int
    was_cut: NDArray[np.bool_] | None
    """For each row, whether the model reads only its start."""

    def __call__(self, rows: Indices) -> Any:
        """A table of the outputs for these rows, in their order. Every rank must call this."""


def run(job: PredictJob, session: Session) -> dict[str, Any]:
    store, machine, accelerator = open_store(job.store), ranks.claim_machine(job.hardware), ranks.join(job.hardware)
    inputs = fetch_inputs(job, store, session, accelerator)
    strategy = inputs.strategy(accelerator, machine, precision=job.predicting.precision)
    predictor: Predictor = part_of(job.dataset.info.task, "prediction").Predictor(job, inputs, strategy, session)

    total, first = job.dataset.info.splits["test"].rows, accelerator.is_main_process
    shards, folder = Shards(store, job.key), session.folder / "shards"
    folder.mkdir(exist_ok=True)
    resumed = int(ranks.sum_over_ranks(accelerator, torch.tensor([shards.fetch(folder, session.warn) if first else 0])))
    if resumed:
        session.note(f"Resuming after {resumed:,} of {total:,} rows.")
    size = job.shard_rows or predictor.shard_rows * accelerator.num_processes
    was_cut = np.zeros(total, bool) if predictor.was_cut is None else predictor.was_cut
    cut = int(was_cut.sum())
    advance = session.counting(total, resumed)
    for start in range(resumed, total, size):
        end = min(start + size, total)
        table = predictor(np.arange(start, end))
        if cut:
            table = table.append_column("cut", pa.array(was_cut[start:end].repeat(predictor.outputs_per_row)))
        if first:
            pq.write_table(table, file := folder / shards.file_name(start))
            shards.add(start, end, file)
        advance(end - start)
    if not first:
        return {}

    file = session.folder / PREDICTIONS_FILE
    counts = assemble(inputs.dataset / INPUT_FILE, folder, predictor.outputs_per_row, job.model, file, session)
    details = counts | {"precision": strategy.layout.precision, "dataset": job.dataset.id, "model": job.model.version}
    artifact = store.publish("prediction", {PREDICTIONS_FILE: file}, details | {"cut": cut})
    point(store, job.key, artifact, job.run_id)
    shards.clear()
    return {"path": artifact.path, "resumed_from_row": resumed or None}


def assemble(
    source: Path, shards: Path, repeats: int, model: ModelSource, file: Path, session: Session
) -> dict[str, Any]:
    """Write the input's columns and then the shards', a shard at a time."""
    inputs = pa.ipc.open_file(pa.memory_map(str(source))).read_all()
    model_id = model.name if model.kind == "hub" else model.version[:20]
    files = sorted(shards.iterdir())
    own = pq.read_schema(files[0]).append(pa.field("model_id", pa.string()))
    names = free_names(own.names, inputs.column_names)
    for old, new in zip(own.names, names, strict=True):
        if old != new:
            session.warn(f'The input has a column "{old}" already, so the new one is "{new}".')
    schema = pa.schema([*inputs.schema, *(field.with_name(name) for field, name in zip(own, names, strict=True))])
    done = unanswered = 0
    with pq.ParquetWriter(file, schema) as writer:
        for shard in map(pq.read_table, files):
            rows = len(shard) // repeats
            given = inputs.slice(done, rows).take(np.arange(rows).repeat(repeats))
            writer.write_table(pa.table([*given.columns, *shard.columns, [model_id] * len(shard)], schema=schema))
            done += rows
            unanswered += shard["prediction"].null_count // repeats
    return {"rows": done * repeats, "input_rows": done, "unanswered": unanswered}
