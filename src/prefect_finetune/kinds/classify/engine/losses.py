"""What training minimises: cross-entropy for classes, its binary form for sets of them, squared error for a number."""

import json

import numpy as np
import torch
from torch.nn import functional

from prefect_finetune.kinds.classify.engine.rows import Labels
from prefect_finetune.spec.references import DatasetSchema


def problem_type(schema: DatasetSchema) -> str:
    """Return transformers' name for the task."""
    if schema.labels is None:
        return "regression"
    return "multi_label_classification" if schema.multi_label else "single_label_classification"


def row_losses(
    schema: DatasetSchema,
    logits: torch.Tensor,
    labels: torch.Tensor,
    weights: torch.Tensor | None = None,
    smoothing: float = 0,
) -> torch.Tensor:
    """logits: [rows, labels] in the data's order. labels: [rows], or [rows, labels] of 0 and 1. Returns [rows]."""
    if schema.labels is None:
        return functional.mse_loss(logits[:, 0], labels.to(logits.dtype), reduction="none")
    if schema.multi_label:
        targets = labels.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        return functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="none").mean(
            1
        )
    return functional.cross_entropy(logits, labels.long(), weights, reduction="none", label_smoothing=smoothing)


def class_weights(schema: DatasetSchema, asked: str, labels: Labels) -> Labels:
    """Return each class's weight. With several labels a row, it is that of having the label against lacking it.

    Otherwise the weights average 1 over the training rows, so no batch needs a normaliser of its own.
    """
    names = schema.labels or []
    if schema.multi_label:
        counts = labels.sum(axis=0, dtype=np.float64)
        weights = (len(labels) - counts).clip(min=1) / counts.clip(min=1)
    else:
        counts = np.bincount(labels.astype(int), minlength=len(names))
        weights = 1 / counts.clip(min=1)
    if asked == "sqrt":
        weights = np.sqrt(weights)
    elif asked != "balanced":
        given = json.loads(asked)
        weights = np.array([given.get(name, 1.0) for name in names])
    return np.asarray(weights if schema.multi_label else weights * len(labels) / (weights @ counts), np.float32)


def probabilities(schema: DatasetSchema, logits: torch.Tensor) -> torch.Tensor:
    return logits.sigmoid() if schema.multi_label else logits.softmax(dim=1)


def predictions(schema: DatasetSchema, logits: torch.Tensor) -> torch.Tensor:
    """Return the predicted labels, in the shape that true labels have."""
    if schema.labels is None:
        return logits[:, 0]
    if not schema.multi_label:
        return logits.argmax(dim=1)
    return (logits > logits.new_tensor(schema.thresholds or 0.5).logit()).long()


def confidence(schema: DatasetSchema, logits: torch.Tensor) -> torch.Tensor:
    """Return the probability that the prediction is right: of the class, or of the whole set of labels."""
    chances = probabilities(schema, logits)
    if not schema.multi_label:
        return chances.amax(dim=1)
    return chances.where(predictions(schema, logits).bool(), 1 - chances).prod(dim=1)
