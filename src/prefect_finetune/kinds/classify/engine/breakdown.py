"""Where a model goes wrong on a split: by class, and row by row."""

import math
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from prefect_finetune.engine.batches import Indices
from prefect_finetune.kinds.classify.engine.losses import confidence, predictions, probabilities, row_losses
from prefect_finetune.kinds.classify.engine.rows import Labels
from prefect_finetune.kinds.classify.metrics import Breakdown, Classes, Coverage, Mistake
from prefect_finetune.scores.outcomes import Array, Outcomes
from prefect_finetune.spec.references import DatasetSchema

_MISTAKES = 20
_CLASSES_IN_A_PICTURE = 30
_TEXT_CHARACTERS = 500


def break_down(file: Path, schema: DatasetSchema, logits: torch.Tensor, labels: Labels, own: Outcomes) -> Breakdown:
    known = np.array(own.rows)
    logits = logits[known].double()
    labels = labels[known]
    mistakes = _mistakes(file, schema, known, logits, labels)
    per_class = own.per_class() if isinstance(own, Classes) else {}
    coverage = _coverage(confidence(schema, logits).numpy(), own.row_scores("accuracy")) if per_class else []
    found = Breakdown(per_class=per_class, mistakes=mistakes, coverage=coverage)
    if schema.multi_label or not per_class:
        return found
    shown = np.sort(np.argsort([-each.rows for each in per_class.values()], kind="stable")[:_CLASSES_IN_A_PICTURE])
    place = np.full(len(per_class), len(shown))  # the rarer classes share the last row and column
    place[shown] = np.arange(len(shown))
    matrix = np.zeros((place.max() + 1,) * 2, dtype=int)
    np.add.at(matrix, (place[labels.astype(int)], place[predictions(schema, logits).numpy()]), 1)
    return found.model_copy(update={"confusion": matrix.tolist(), "confused": shown.tolist()})


def _coverage(confidences: Array, right: Array) -> list[Coverage]:
    """The thresholds are rounded down to what a person would type, and the figures are those of the rounded ones."""
    thresholds = {
        math.floor(1000 * each) / 1000 for each in np.quantile(confidences, np.arange(10) / 10, method="lower")
    }
    answered = {each: confidences >= each for each in sorted(thresholds)}
    return [
        Coverage(min_confidence=each, share=rows.mean(), accuracy=right[rows].mean()) for each, rows in answered.items()
    ]


def _mistakes(file: Path, schema: DatasetSchema, known: Indices, logits: torch.Tensor, labels: Labels) -> list[Mistake]:
    """The wrong answers that the model was surest of; for a regression, the largest errors."""
    guesses = predictions(schema, logits).numpy()
    names = schema.labels
    wrong = (guesses != labels).reshape(len(labels), -1)
    if names is None:
        sureness = row_losses(schema, logits, torch.from_numpy(labels)).numpy()
    elif schema.multi_label:
        sureness = (logits.abs().sigmoid().numpy() * wrong).max(axis=1)
    else:
        sureness = probabilities(schema, logits).max(dim=1).values.numpy()
    worst = [row for row in np.argsort(-sureness, kind="stable").tolist() if wrong[row].any()][:_MISTAKES]
    if not worst:
        return []
    rows = pq.read_table(file, columns=["idx", *schema.text_columns]).take(known[worst]).to_pylist()

    def shown(value: Labels) -> str:
        if names is None:
            return f"{value:.4g}"
        return ", ".join(names[i] for i in np.flatnonzero(value)) if schema.multi_label else names[int(value)]

    return [
        Mistake(
            idx=row["idx"],
            texts=[row[name][:_TEXT_CHARACTERS] for name in schema.text_columns],
            label=shown(labels[index]),
            prediction=shown(guesses[index]),
            confidence=None if names is None else float(sureness[index]),
        )
        for index, row in zip(worst, rows, strict=True)
    ]
