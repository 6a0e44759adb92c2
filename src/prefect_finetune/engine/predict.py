"""The predict job: run a model over rows, a shard at a time. Finished shards are kept, so it resumes."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import set_up_to_run
from prefect_finetune.engine.running import Predictor
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import ranks
from prefect_finetune.kinds import parts_of
from prefect_finetune.spec.jobs import PredictJob
from prefect_finetune.spec.manifests import PredictionsDetails
from prefect_finetune.spec.references import INPUT_FILE, PREDICTIONS_FILE, ModelSource, free_names
from prefect_finetune.spec.results import Predicted
from prefect_finetune.store import open_store
from prefect_finetune.store.checkpoints import Shards
from prefect_finetune.store.index import point


def with_cut_marked(predictor: Predictor, rows: Indices) -> Any:
    table = predictor(rows)
    was_cut = predictor.was_cut
    return (
        table.append_column("cut", pa.array(was_cut[rows].repeat(predictor.options.samples)))
        if was_cut.any()
        else table
    )


def run(job: PredictJob, session: Session) -> Predicted | None:
    store = open_store(job.store)
    inputs, strategy = set_up_to_run(job, store, session)
    predictor = parts_of(job.dataset.info.task).load_engine().predictor(inputs, strategy)
    total = job.dataset.info.splits["test"].rows
    is_first = strategy.accelerator.is_main_process

    shards = Shards(store, job.key)
    folder = session.folder / "shards"
    folder.mkdir(exist_ok=True)
    fetched_rows = shards.fetch(folder, session.warn) if is_first else 0
    resumed = int(ranks.sum_over_ranks(strategy.accelerator, torch.tensor([fetched_rows])))
    if resumed:
        session.note(f"Resuming after {resumed:,} of {total:,} rows.")

    size = job.shard_rows or predictor.shard_rows * strategy.accelerator.num_processes
    advance = session.counting(total, resumed)
    for start in range(resumed, total, size):
        end = min(start + size, total)
        table = with_cut_marked(predictor, np.arange(start, end))
        if is_first:
            shard = folder / shards.file_name(start)
            pq.write_table(table, shard)
            shards.add(start, end, shard)
        advance(end - start)
    if not is_first:
        return None

    file = session.folder / PREDICTIONS_FILE
    unanswered = assemble(inputs.dataset / INPUT_FILE, folder, job.predicting.samples, job.model, file, session)
    details = PredictionsDetails(
        dataset=job.dataset.id,
        model=job.model.version,
        rows=total * job.predicting.samples,
        input_rows=total,
        unanswered=unanswered,
        precision=strategy.layout.precision,
        cut=int(predictor.was_cut.sum()),
    )
    artifact = store.publish("prediction", {PREDICTIONS_FILE: file}, details)
    point(store, job.key, artifact, job.run_id)
    shards.clear()
    return Predicted(path=artifact.path, id=artifact.id, resumed_from_row=resumed or None)


def assemble(source: Path, shards: Path, repeats: int, model: ModelSource, file: Path, session: Session) -> int:
    """Write the input's columns and then the shards', a shard at a time. Returns how many rows have no answer."""
    inputs = pa.ipc.open_file(pa.memory_map(str(source))).read_all()
    model_id = model.name if model.origin == "hub" else model.version[:20]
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
    return int(unanswered)
