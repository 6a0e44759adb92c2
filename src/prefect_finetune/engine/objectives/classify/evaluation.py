"""A classifier's prediction for every row, and its scores."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objectives.classify import scoring
from prefect_finetune.engine.objectives.classify.breakdown import break_down
from prefect_finetune.engine.objectives.classify.files import ClassifyFiles
from prefect_finetune.engine.objectives.classify.prediction import prediction_columns, require_finite
from prefect_finetune.engine.objectives.classify.rows import read_labels
from prefect_finetune.engine.objectives.classify.scoring import labelled_outcomes
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.kinds.classify.records import BREAKDOWN_FILE
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.spec.references import DatasetInfo


def evaluate(job: EvaluateJob, inputs: Inputs, strategy: Strategy, session: Session, output: Path) -> dict[str, Any]:
    assert isinstance(inputs.files, ClassifyFiles)
    info = inputs.files.widened(job.dataset.info, job.scoring)
    model = inputs.files.for_running(info, job.scoring, inputs.max_length, strategy)
    info = info.model_copy(update={"thresholds": model.schema.thresholds})
    total = sum(info.splits[name].rows for name in info.held_out)
    advance, logits = session.counting(total), {}
    splits = {split: inputs.rows(split, info) for split in info.held_out}
    model.enable_packing(strategy, splits.values(), session)
    for split, rows in splits.items():
        logits[split] = require_finite(model.logits(strategy, rows, advance=advance), job.model)
    advance(total)
    cut = {split: rows.was_cut for split, rows in splits.items()}
    return _write(output, inputs.dataset, info, logits, cut) if strategy.accelerator.is_main_process else {}


def _write(
    output: Path, dataset: Path, info: DatasetInfo, logits: dict[str, torch.Tensor], cut: dict[str, NDArray[np.bool_]]
) -> dict[str, Any]:
    """Write each split's predictions, and return the scores of those that have labels."""
    metrics, baseline, breakdowns = {}, {}, {}
    for split, values in logits.items():
        table = _table(dataset, split, info, values)
        table = table.append_column("cut", pa.array(cut[split])) if cut[split].any() else table
        pq.write_table(table, output / "predictions" / f"{split}.parquet")
        if info.splits[split].labelled:
            labels = read_labels(dataset, split, info)
            own = labelled_outcomes(info, values, labels)
            breakdowns[split] = break_down(dataset / f"{split}.parquet", info, values, labels, own).model_dump()
            metrics[split] = scoring.score(info, values, labels)
            if "train" in info.splits:
                baseline[split] = scoring.baseline(info, own, read_labels(dataset, "train", info))
    (output / BREAKDOWN_FILE).write_text(json.dumps(breakdowns))
    counts = {split: len(values) for split, values in logits.items()}
    return {"metrics": metrics, "baseline": baseline, "predictions": counts}


def _table(dataset: Path, split: str, info: DatasetInfo, logits: torch.Tensor) -> Any:
    source = pq.read_table(dataset / f"{split}.parquet")
    columns = {name: source[name] for name in ("idx", *info.text_columns, "label")}
    if (names := info.labels) and info.multi_label:
        labels = [None if row is None else [names[index] for index in row] for row in source["label"].to_pylist()]
        columns["label"] = pa.array(labels, pa.list_(pa.string()))
    elif names:
        columns["label"] = pa.array(names).take(source["label"])
    return pa.table(columns | prediction_columns(info, logits))
