"""GLUE's official metrics as an `evaluate` module. `evaluate.load("glue")` would fetch a script from the Hub."""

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

from prefect_finetune.engine.objective import predictions, summed_loss
from prefect_finetune.spec.references import Objective

Figures = dict[str, int | float | None]

# Each takes (references, predictions). F1 is that of the data's second label, as in GLUE.
_METRICS: dict[str, Callable[[Any, Any], float]] = {
    "accuracy": accuracy_score,
    "f1": lambda truth, guess: f1_score(truth, guess, zero_division=0.0),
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
        features = datasets.Features({"predictions": value, "references": value})
        return evaluate.MetricInfo(description="", citation="", inputs_description="", features=features)

    def _compute(self, predictions: Any, references: Any) -> Figures:
        truth, guess = np.asarray(references), np.asarray(predictions)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a constant's correlation is undefined; None says so
            figures = {name: float(_METRICS[name](truth, guess)) for name in self.objective.metrics}
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}

    def _of(self, guesses: NDArray[Any], labels: NDArray[np.float64]) -> Figures:
        kind = np.int64 if self.objective.labels else np.float64
        return dict(self.compute(predictions=guesses.astype(kind), references=labels.astype(kind)))

    def score(self, logits: torch.Tensor, labels: NDArray[np.float64]) -> Figures:
        """The row count, the mean loss and the task's metrics, over the rows that have a label."""
        known = ~np.isnan(labels)
        logits, labels = logits[torch.from_numpy(known)].double(), labels[known]
        loss = summed_loss(self.objective, logits, torch.from_numpy(labels)).item() / len(labels)
        figures = self._of(predictions(self.objective, logits).numpy(), labels)
        return {"rows": len(labels), "loss": loss, **figures}

    def baseline(self, train_labels: NDArray[np.float64], labels: NDArray[np.float64]) -> Figures:
        """The metrics of always giving the training rows' most common label, or their mean."""
        train_labels, labels = train_labels[~np.isnan(train_labels)], labels[~np.isnan(labels)]
        guess = np.bincount(train_labels.astype(int)).argmax() if self.objective.labels else train_labels.mean()
        return self._of(np.full(len(labels), guess), labels)
