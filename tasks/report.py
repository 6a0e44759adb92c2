"""What a finished run leaves for people: artifacts in the Prefect UI, and its result."""

import json
import tempfile
from pathlib import Path
from typing import Any

from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact
from prefect.runtime import flow_run

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.spec.orders import Order, Results
from prefect_finetune.spec.references import BREAKDOWN_FILE, TRAINING_FILE, Breakdown, DatasetRef, History
from prefect_finetune.store.index import name_run
from prefect_finetune.targets.ledger import Ledger
from prefect_finetune.tasks.curves import loss_curve
from prefect_finetune.tasks.mistakes import publish_breakdown
from prefect_finetune.tasks.summary import score_rows, summary_markdown


def report_dataset(dataset: DatasetRef, store: FinetuneStore) -> dict[str, Any]:
    name_run(store.opened, str(flow_run.name), f"datasets/{dataset.id}")
    return _summarised(_dataset_result(dataset))


def report(order: Order, results: Results, ledger: Ledger, store: FinetuneStore) -> dict[str, Any]:
    model, evaluation = results.model, results.evaluation
    name_run(store.opened, str(flow_run.name), f"models/{model.id}" if model else f"evaluations/{evaluation.id}")
    result = _dataset_result(order.dataset)
    if model:
        result |= {"model": model.brief(), "training": model.training.model_dump()}
        curve = loss_curve(History.model_validate(_read(store, f"models/{model.id}", TRAINING_FILE)["history"]))
        create_image_artifact(curve, key="loss-curve", description=f"Loss of model {model.id}")
    breakdowns = _read(store, f"evaluations/{evaluation.id}", BREAKDOWN_FILE)
    for split in list(breakdowns)[:1]:
        publish_breakdown(split, Breakdown.model_validate(breakdowns[split]))
    result |= {
        "base_model" if model else "scored_model": {"name": order.model.name, "version": order.model.version},
        "evaluation": evaluation.brief() | {"rows": evaluation.predictions},
        "metrics": evaluation.metrics,
        "baseline": evaluation.baseline,
        "per_class": {split: breakdown["per_class"] for split, breakdown in breakdowns.items()},
        "attempts": [attempt.model_dump() for attempt in ledger.attempts],
        "spend": ledger.spend.model_dump(),
    }
    if rows := score_rows(result):
        description = "Scores, beside always giving the most common training label (for a regression, the mean)"
        create_table_artifact(rows, key="metrics", description=description)
    return _summarised(result)


def _dataset_result(dataset: DatasetRef) -> dict[str, Any]:
    rows = {name: split.rows for name, split in dataset.info.splits.items()}
    return {"run": flow_run.name, "dataset": dataset.brief() | {"task": dataset.info.task, "rows": rows}}


def _summarised(result: dict[str, Any]) -> dict[str, Any]:
    create_markdown_artifact(summary_markdown(result), key="summary", description="What this run made")
    return result


def _read(store: FinetuneStore, path: str, name: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return json.loads((store.opened.fetch(store.opened.load(path), Path(folder), [name]) / name).read_bytes())
