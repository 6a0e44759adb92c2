"""The evaluate job: score a model as it is stored, and keep its prediction for every row."""

import json
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from prefect_finetune.engine import strategy
from prefect_finetune.engine.inference import logits_of
from prefect_finetune.engine.inputs import fetch_inputs
from prefect_finetune.engine.objective import predictions
from prefect_finetune.engine.rows import Rows, read_labels
from prefect_finetune.engine.scoring import TaskMetric
from prefect_finetune.engine.session import Session
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.spec.jobs import EvaluateJob, Progress
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import point


def run(job: EvaluateJob, session: Session) -> dict[str, Any]:
    # Always fp32: a score must not depend on the machine, and plain transformers must reproduce it.
    accelerator, _ = strategy.start(job.hardware, "fp32")
    store, info = open_store(job.store), job.dataset.info
    dataset, files = fetch_inputs(job, store, session.folder, accelerator)
    model = files.for_scoring(info, job.scoring)
    model.network.to(accelerator.device)

    total, done, started = sum(info.splits[name].rows for name in info.held_out), 0, time.monotonic()

    def on_rows(count: int) -> None:
        nonlocal done
        done = min(total, done + count * accelerator.num_processes)  # the other ranks keep about this pace
        session.report(Progress(unit="row", done=done, total=total, per_second=done / (time.monotonic() - started)))

    logits = {}
    for split in info.held_out:
        rows = Rows(dataset, split, info, model.tokenizer, model.max_length)
        logits[split] = logits_of(accelerator, model, rows, job.hardware.micro_batch_tokens, on_rows)
        if not logits[split].isfinite().all():
            raise NonFiniteLoss(f'"{job.model.name}" gives NaN or infinite outputs on {split}. Train it again.')
    on_rows(total)
    if not accelerator.is_main_process:
        return {}

    output = session.folder / "evaluation"
    details = _write(output, dataset, info, logits) | {"dataset": job.dataset.id, "model": job.model.version}
    (output / "metrics.json").write_text(json.dumps(details, indent=1))
    artifact = store.publish("evaluation", files_in(output), details)
    point(store, job.key, artifact, job.run_id)
    return {"path": artifact.path}


def _write(output: Path, dataset: Path, info: DatasetInfo, logits: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Write each split's predictions, and return the scores of those that have labels."""
    (output / "predictions").mkdir(parents=True)
    metric = TaskMetric(info, output.parent)
    metrics, baseline = {}, {}
    for split, values in logits.items():
        pq.write_table(_table(dataset, split, info, values), output / "predictions" / f"{split}.parquet")
        if info.splits[split].labelled:
            labels = read_labels(dataset, split)
            metrics[split] = metric.score(values, labels)
            if "train" in info.splits:
                baseline[split] = metric.baseline(read_labels(dataset, "train"), labels)
    counts = {split: len(values) for split, values in logits.items()}
    return {"metrics": metrics, "baseline": baseline, "predictions": counts}


def _table(dataset: Path, split: str, info: DatasetInfo, logits: torch.Tensor) -> Any:
    source = pq.read_table(dataset / f"{split}.parquet", columns=["idx", "label"])
    columns = {"idx": source["idx"], "label": source["label"], "prediction": predictions(info, logits).numpy()}
    if info.labels:
        names = pa.array(info.labels)
        columns["label"], columns["prediction"] = (names.take(source["label"]), names.take(columns["prediction"]))
        probabilities = logits.softmax(dim=1).numpy()
        columns |= {f"p({name})": probabilities[:, index] for index, name in enumerate(info.labels)}
    return pa.table(columns)
