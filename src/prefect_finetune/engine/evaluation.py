"""The evaluate job: score a model as it is stored, and keep its prediction for every row."""

import json
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from prefect_finetune.engine import strategy
from prefect_finetune.engine.breakdown import break_down
from prefect_finetune.engine.inference import logits_of
from prefect_finetune.engine.inputs import fetch_inputs
from prefect_finetune.engine.objective import predictions, probabilities
from prefect_finetune.engine.rows import read_labels
from prefect_finetune.engine.scoring import TaskMetric
from prefect_finetune.engine.session import Session
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.spec.jobs import EvaluateJob, Progress
from prefect_finetune.spec.references import BREAKDOWN_FILE, DatasetInfo
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import point


def run(job: EvaluateJob, session: Session) -> dict[str, Any]:
    # Always fp32: a score must not depend on the machine, and plain transformers must reproduce it.
    accelerator, _ = strategy.start(job.hardware, "fp32")
    store = open_store(job.store)
    inputs = fetch_inputs(job, job.scoring.max_length or job.model.max_length, store, session, accelerator)
    info = inputs.files.widened(job.dataset.info, job.scoring)
    model = inputs.files.for_scoring(info, job.scoring)
    model.network.to(accelerator.device)

    total, done, started = sum(info.splits[name].rows for name in info.held_out), 0, time.monotonic()

    def on_rows(count: int) -> None:
        nonlocal done
        done = min(total, done + count * accelerator.num_processes)  # the other ranks keep about this pace
        session.report(Progress(unit="row", done=done, total=total, per_second=done / (time.monotonic() - started)))

    logits = {}
    for split in info.held_out:
        rows = inputs.rows(split, info)
        logits[split] = logits_of(accelerator, model, rows, job.hardware.micro_batch_tokens, on_rows)
        if not logits[split].isfinite().all():
            raise NonFiniteLoss(f'"{job.model.name}" gives NaN or infinite outputs on {split}. Train it again.')
    on_rows(total)
    if not accelerator.is_main_process:
        return {}

    output = session.folder / "evaluation"
    details = _write(output, inputs.dataset, info, logits) | {"dataset": job.dataset.id, "model": job.model.version}
    (output / "metrics.json").write_text(json.dumps(details, indent=1))
    artifact = store.publish("evaluation", files_in(output), details)
    point(store, job.key, artifact, job.run_id)
    return {"path": artifact.path}


def _write(output: Path, dataset: Path, info: DatasetInfo, logits: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Write each split's predictions, and return the scores of those that have labels."""
    (output / "predictions").mkdir(parents=True)
    metric = TaskMetric(info, output.parent)
    metrics, baseline, breakdowns = {}, {}, {}
    for split, values in logits.items():
        pq.write_table(_table(dataset, split, info, values), output / "predictions" / f"{split}.parquet")
        if info.splits[split].labelled:
            labels = read_labels(dataset, split, info)
            breakdowns[split] = break_down(dataset / f"{split}.parquet", info, values, labels).model_dump()
            metrics[split] = metric.score(values, labels)
            if "train" in info.splits:
                baseline[split] = metric.baseline(read_labels(dataset, "train", info), labels)
    (output / BREAKDOWN_FILE).write_text(json.dumps(breakdowns))
    counts = {split: len(values) for split, values in logits.items()}
    return {"metrics": metrics, "baseline": baseline, "predictions": counts}


def _table(dataset: Path, split: str, info: DatasetInfo, logits: torch.Tensor) -> Any:
    source, guesses = pq.read_table(dataset / f"{split}.parquet"), predictions(info, logits).numpy()
    columns = {name: source[name] for name in ("idx", *info.text_columns, "label")}
    if (names := info.labels) is None:
        return pa.table(columns | {"prediction": guesses})
    if info.multi_label:
        kind = pa.list_(pa.string())
        columns["label"] = pa.array([row and [names[i] for i in row] for row in source["label"].to_pylist()], kind)
        columns["prediction"] = pa.array([[names[i] for i in row.nonzero()[0]] for row in guesses], kind)
    else:
        columns["label"], columns["prediction"] = (pa.array(names).take(each) for each in (source["label"], guesses))
    chances = probabilities(info, logits).numpy()
    return pa.table(columns | {f"p({name})": chances[:, index] for index, name in enumerate(names)})
