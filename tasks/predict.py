"""The predict task: a model over unlabelled rows, and the file that the user asked for."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.outputs import Destination
from prefect_finetune.formatting import counted
from prefect_finetune.nodes.local import Nodes
from prefect_finetune.report.progress import log
from prefect_finetune.run import Run
from prefect_finetune.spec.jobs import PredictJob
from prefect_finetune.spec.references import PREDICTIONS_FILE, PredictionsRef
from prefect_finetune.spec.results import Predicted
from prefect_finetune.store.artifacts import fetched
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.cache import cache_entry
from prefect_finetune.tasks.stage import within_reach


@step("predict")
def predict(run: Run[PredictJob], nodes: Nodes) -> PredictionsRef:
    """Run a model over every row, after the shards that an earlier attempt finished."""
    store = run.store.opened
    hit = "this model has already been run over these rows in this way."
    resumed = None
    with cache_entry(store, run.job.key, lambda _: hit, run.execution) as entry:
        made = entry.artifact
        if made is None:
            job = run.job_for_the_engine(model=within_reach(run.job.model, nodes))
            result = nodes.launch("predict", job, Predicted, entry.lock_lost)
            made = store.load(result.path)
            resumed = result.resumed_from_row
    details = dict(made.as_predictions)
    return PredictionsRef(id=made.id, uri=made.uri, cached=entry.cached, resumed_from_row=resumed, **details)


def deliver(predictions: PredictionsRef, destination: Destination, store: FinetuneStore) -> int:
    """Write the output, and return how many of its cells were guarded against spreadsheets."""
    with fetched(store.opened, store.opened.load(f"predictions/{predictions.id}"), PREDICTIONS_FILE) as file:
        return _write(file, destination)


def write_table(table: Any, destination: Destination) -> None:
    """The same for an Arrow table."""
    with tempfile.NamedTemporaryFile() as file:
        pq.write_table(table, file.name)
        _write(Path(file.name), destination)


def _write(file: Path, destination: Destination) -> int:
    guarded = destination.write(file)
    if guarded:
        log(
            f"{destination.place}: a ' was put before {counted(guarded, 'cell')} that a spreadsheet would run as a "
            "formula. To join on such cells, ask for .xlsx, .jsonl or .parquet, which keep them as they are.",
            logging.WARNING,
        )
    return guarded
