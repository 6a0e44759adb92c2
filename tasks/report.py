"""What a finished run leaves for people: artifacts in the Prefect UI, and its result."""

import json
import tempfile
from pathlib import Path
from typing import Any

from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact
from prefect.runtime import flow_run

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.outputs import Destination
from prefect_finetune.spec.orders import Order, Results
from prefect_finetune.spec.references import (
    ANSWERS_FILE,
    BREAKDOWN_FILE,
    TRAINING_FILE,
    Breakdown,
    Comparison,
    DatasetRef,
    EvaluationRef,
    History,
)
from prefect_finetune.store.index import name_run, set_tag
from prefect_finetune.targets.ledger import Ledger
from prefect_finetune.tasks.curves import loss_curve
from prefect_finetune.tasks.mistakes import publish_answers, publish_breakdown
from prefect_finetune.tasks.monitor import say
from prefect_finetune.tasks.predict import deliver
from prefect_finetune.tasks.summary import score_rows, summary_markdown


def _name(path: str, tag: str | None, store: FinetuneStore) -> dict[str, str]:
    """Let the run's name, and its tag, stand for its main output."""
    name_run(store.opened, str(flow_run.name), path)
    if tag and (before := set_tag(store.opened, tag, path)) not in (None, path):
        say(f"The tag {tag} has moved from {before} to {path}.")
    return {"tag": tag} if tag else {}


def report_dataset(dataset: DatasetRef, store: FinetuneStore, tag: str | None = None) -> dict[str, Any]:
    return _summarised(_dataset_result(dataset) | _name(f"datasets/{dataset.id}", tag, store))


def _evaluation(order: Order, evaluation: EvaluationRef, store: FinetuneStore) -> dict[str, Any]:
    result = {
        "evaluation": evaluation.brief() | {"rows": evaluation.predictions, "precision": evaluation.precision},
        "metrics": evaluation.metrics,
        "baseline": evaluation.baseline,
    }
    if order.dataset.info.is_chat:
        for split, answers in list(_read(store, f"evaluations/{evaluation.id}", ANSWERS_FILE).items())[:1]:
            publish_answers(split, list(map(Comparison.model_validate, answers)))
        return result
    breakdowns = _read(store, f"evaluations/{evaluation.id}", BREAKDOWN_FILE)
    for split in list(breakdowns)[:1]:
        publish_breakdown(split, Breakdown.model_validate(breakdowns[split]))
    return result | {"per_class": {split: breakdown["per_class"] for split, breakdown in breakdowns.items()}}


def report(
    order: Order, results: Results, ledger: Ledger, store: FinetuneStore, tag: str | None, output: Destination | None
) -> dict[str, Any]:
    model, evaluation, predictions = results.model, results.evaluation, results.predictions
    made = {"models": model, "predictions": predictions, "evaluations": evaluation}
    result = _dataset_result(order.dataset)
    result |= _name(next(f"{folder}/{each.id}" for folder, each in made.items() if each), tag, store)
    if model:
        result |= {"model": model.brief(), "training": model.training.model_dump()}
        curve = loss_curve(History.model_validate(_read(store, f"models/{model.id}", TRAINING_FILE)["history"]))
        create_image_artifact(curve, key="loss-curve", description=f"Loss of model {model.id}")
    role = "base_model" if model else "used_model" if predictions else "scored_model"
    result[role] = {"name": order.model.name, "version": order.model.version}
    if evaluation:
        result |= _evaluation(order, evaluation, store)
    if predictions:
        if output:
            deliver(predictions, output, store)
        result["predictions"] = predictions.model_dump() | {"output": output and output.place}
    result |= {"attempts": [attempt.model_dump() for attempt in ledger.attempts], "spend": ledger.spend.model_dump()}
    if rows := score_rows(result):
        beside = "always giving the most common training label (for a regression, the mean)"
        beside = "the base model's" if order.dataset.info.is_chat else beside
        create_table_artifact(rows, key="metrics", description=f"Scores, beside {beside}")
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
