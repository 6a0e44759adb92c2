"""Where a model goes wrong on a split: by class, and row by row."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.classifier.objective import predictions, probabilities, row_losses
from prefect_finetune.engine.classifier.rows import Labels, has_label
from prefect_finetune.spec.records import Breakdown, ClassFigures, Mistake
from prefect_finetune.spec.references import Objective

_MISTAKES = 20
_CLASSES_IN_A_PICTURE = 30
_TEXT_CHARACTERS = 500


def break_down(file: Path, objective: Objective, logits: torch.Tensor, labels: Labels) -> Breakdown:
    known = np.flatnonzero(has_label(labels))
    logits, labels, names = logits[known].double(), labels[known], objective.labels
    guesses = predictions(objective, logits).numpy()
    mistakes = _mistakes(file, objective, known, logits, labels)
    if names is None:
        return Breakdown(mistakes=mistakes)
    truth, classes = labels.astype(int), list(range(len(names)))
    precision, recall, f1, rows = precision_recall_fscore_support(truth, guesses, labels=classes, zero_division=np.nan)
    per_class = {
        name: ClassFigures(
            rows=int(rows[i]), precision=_defined(precision[i]), recall=_defined(recall[i]), f1=_defined(f1[i])
        )
        for i, name in enumerate(names)
    }
    if objective.multi_label:
        return Breakdown(per_class=per_class, mistakes=mistakes)
    shown = np.sort(np.argsort(-rows, kind="stable")[:_CLASSES_IN_A_PICTURE])
    place = np.full(len(names), len(shown))  # the rarer classes share the last row and column
    place[shown] = np.arange(len(shown))
    matrix = confusion_matrix(place[truth], place[guesses], labels=np.arange(place.max() + 1))
    return Breakdown(per_class=per_class, mistakes=mistakes, confusion=matrix.tolist(), confused=shown.tolist())


def _defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _mistakes(file: Path, objective: Objective, known: Indices, logits: torch.Tensor, labels: Labels) -> list[Mistake]:
    """The wrong answers that the model was surest of; for a regression, the largest errors."""
    guesses, names = predictions(objective, logits).numpy(), objective.labels
    wrong = (guesses != labels).reshape(len(labels), -1)
    if names is None:
        sureness = row_losses(objective, logits, torch.from_numpy(labels)).numpy()
    elif objective.multi_label:
        sureness = (logits.abs().sigmoid().numpy() * wrong).max(axis=1)
    else:
        sureness = probabilities(objective, logits).max(dim=1).values.numpy()
    worst = [row for row in np.argsort(-sureness, kind="stable").tolist() if wrong[row].any()][:_MISTAKES]
    if not worst:
        return []
    rows = pq.read_table(file, columns=["idx", *objective.text_columns]).take(known[worst]).to_pylist()

    def shown(value: Labels) -> str:
        if names is None:
            return f"{value:.4g}"
        return ", ".join(names[i] for i in np.flatnonzero(value)) if objective.multi_label else names[int(value)]

    return [
        Mistake(
            idx=row["idx"],
            texts=[row[name][:_TEXT_CHARACTERS] for name in objective.text_columns],
            label=shown(labels[index]),
            prediction=shown(guesses[index]),
            confidence=None if names is None else float(sureness[index]),
        )
        for index, row in zip(worst, rows, strict=True)
    ]
