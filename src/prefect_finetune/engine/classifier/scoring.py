"""The metrics as an `evaluate` module. `evaluate.load("glue")` would fetch a script from the Hub."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import evaluate
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

from prefect_finetune.engine.classifier.objective import predictions, row_losses
from prefect_finetune.engine.classifier.rows import Labels, has_label
from prefect_finetune.spec.references import Figures, Objective

# Each takes (references, predictions). F1 is that of the data's second label, as in GLUE. Macro F1 is over the
# classes that occur or are predicted. With several labels a row, accuracy counts rows that have all of them right.
_METRICS: dict[str, Callable[[Any, Any], float]] = {
    "accuracy": accuracy_score,
    "f1": lambda truth, guess: f1_score(truth, guess, zero_division=0.0),
    "macro_f1": lambda truth, guess: f1_score(truth, guess, average="macro", zero_division=np.nan),
    "micro_f1": lambda truth, guess: f1_score(truth, guess, average="micro", zero_division=0.0),
    "rmse": lambda truth, guess: np.sqrt(np.mean((truth - guess) ** 2)),
    "mae": lambda truth, guess: np.mean(np.abs(truth - guess)),
    "matthews_correlation": matthews_corrcoef,
    "pearson": lambda truth, guess: pearsonr(truth, guess).statistic if len(truth) > 1 else math.nan,
    "spearmanr": lambda truth, guess: spearmanr(truth, guess).statistic,
}


class TaskMetric(evaluate.Metric):  # type: ignore[misc]
    def __init__(self, objective: Objective, folder: Path) -> None:
        self.objective = objective
        super().__init__(config_name=objective.task, keep_in_memory=True, cache_dir=str(folder / "metrics"))

    def _info(self) -> Any:
        value = datasets.Value("int64" if self.objective.labels else "float64")
        value = datasets.List(value) if self.objective.multi_label else value
        features = datasets.Features({"predictions": value, "references": value})
        return evaluate.MetricInfo(description="", citation="", inputs_description="", features=features)

    def _compute(self, predictions: Any, references: Any) -> Figures:
        truth, guess = np.asarray(references), np.asarray(predictions)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a constant's correlation is undefined; None says so
            figures = {name: float(_METRICS[name](truth, guess)) for name in self.objective.metrics}
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}

    def _of(self, guesses: NDArray[Any], labels: Labels) -> Figures:
        kind = np.int64 if self.objective.labels else np.float64
        return dict(self.compute(predictions=guesses.astype(kind), references=labels.astype(kind)))

    def score(self, logits: torch.Tensor, labels: Labels) -> Figures:
        """The row count, the mean loss and the task's metrics, over the rows that have a label."""
        known = has_label(labels)
        logits, labels = logits[torch.from_numpy(known)].double(), labels[known]
        loss = row_losses(self.objective, logits, torch.from_numpy(labels)).mean().item()
        figures = self._of(predictions(self.objective, logits).numpy(), labels)
        return {"rows": len(labels), "loss": loss, **figures}

    def baseline(self, train_labels: Labels, labels: Labels) -> Figures:
        """The metrics of always giving the training rows' most common label, or their mean."""
        train_labels, labels = train_labels[has_label(train_labels)], labels[has_label(labels)]
        if self.objective.labels is None:
            return self._of(np.full(len(labels), train_labels.mean()), labels)
        answers, counts = np.unique(train_labels, axis=0, return_counts=True)
        return self._of(np.broadcast_to(answers[counts.argmax()], labels.shape), labels)
