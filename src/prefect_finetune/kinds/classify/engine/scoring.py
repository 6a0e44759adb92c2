"""A classifier's scores from its logits, and the temperature and thresholds that fit them best."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from prefect_finetune.kinds.classify.engine.losses import predictions, row_losses
from prefect_finetune.kinds.classify.engine.rows import Labels, has_label
from prefect_finetune.kinds.classify.metrics import Classes, Numbers, outcomes_of
from prefect_finetune.spec.references import DatasetSchema, Figures

_TEMPERATURES = np.geomspace(0.1, 10, 201)
_FEWEST_POSITIVES = 10
"""A label with fewer takes the threshold that is best for all labels together."""


def _comparable(schema: DatasetSchema, labels: NDArray[Any]) -> list[Any]:
    """Return classes as sorted tuples of names, and numbers as they are."""
    names = schema.labels
    if names is None:
        return list(labels.tolist())
    if schema.multi_label:
        return [tuple(sorted(names[index] for index in np.flatnonzero(row))) for row in labels]
    return [(names[int(index)],) for index in labels]


def labelled_outcomes(schema: DatasetSchema, logits: torch.Tensor, labels: Labels) -> Classes | Numbers:
    known = np.flatnonzero(has_label(labels))
    guesses = predictions(schema, logits[known].double()).numpy()
    return outcomes_of(schema, known.tolist(), [], _comparable(schema, labels[known]), _comparable(schema, guesses))


def score(schema: DatasetSchema, logits: torch.Tensor, labels: Labels) -> Figures:
    """Return the row count, the mean loss and the task's metrics, over the rows that have a label."""
    own = labelled_outcomes(schema, logits, labels)
    loss = row_losses(schema, logits[own.rows].double(), torch.from_numpy(labels[own.rows])).mean().item()
    return {"rows": len(own.rows), "loss": loss} | {name: own.score(name) for name in schema.metrics}


def baseline(schema: DatasetSchema, own: Classes | Numbers, train_labels: Labels) -> Figures:
    """Return the metrics of always giving the training rows' most common label, or their mean."""
    constant = own.constant(_comparable(schema, train_labels[has_label(train_labels)]))
    return {name: constant.score(name) for name in schema.metrics}


def fit_temperature(schema: DatasetSchema, logits: torch.Tensor, labels: torch.Tensor) -> float:
    """Return the divisor of the logits that gives the lowest loss.

    The labels are smoothed by one row's worth, so that a few rows without a mistake do not ask for certainty.
    """
    smoothing = 1 / (len(labels) + 2)
    losses = [row_losses(schema, logits / each, labels, smoothing=smoothing).mean() for each in _TEMPERATURES]
    return float(_TEMPERATURES[int(torch.stack(losses).argmin())])


def _best_f1(chances: torch.Tensor, labels: torch.Tensor) -> float:
    ranked, order = chances.sort(descending=True, stable=True)
    f1 = labels[order].cumsum(0) / (torch.arange(1, len(order) + 1) + labels.sum())
    return float(ranked[int(f1.argmax()) :][:2].mean().clamp(1e-6, 1 - 1e-6))  # halfway to the next row


def fit_thresholds(chances: torch.Tensor, labels: torch.Tensor) -> list[float]:
    """Return, for each label, the probability above which giving it has the highest F1. Both are [rows, labels]."""
    shared = _best_f1(chances.flatten(), labels.flatten()) if labels.sum() >= _FEWEST_POSITIVES else 0.5
    columns = zip(chances.T, labels.T, strict=True)
    return [_best_f1(own, true) if true.sum() >= _FEWEST_POSITIVES else shared for own, true in columns]
