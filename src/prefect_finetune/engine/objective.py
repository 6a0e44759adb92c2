"""What training minimises: cross-entropy for classes, squared error for a regression."""

import torch
from torch.nn import functional

from prefect_finetune.spec.references import Objective


def summed_loss(objective: Objective, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """logits: [rows, labels] in the data's order. labels: [rows]. The caller divides by the global count."""
    if objective.labels is None:
        return functional.mse_loss(logits[:, 0], labels.to(logits.dtype), reduction="sum")
    return functional.cross_entropy(logits, labels.long(), reduction="sum")


def predictions(objective: Objective, logits: torch.Tensor) -> torch.Tensor:
    return logits[:, 0] if objective.labels is None else logits.argmax(dim=1)
