"""A network with a head, whose outputs are read in the data's order and units."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch.nn import functional

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.heads import HeadedObjective, output_layer
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.session import Advance, Session, uncounted
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import send
from prefect_finetune.kinds.classify import Classifying
from prefect_finetune.kinds.classify.engine import packing, probe
from prefect_finetune.kinds.classify.engine.losses import confidence, predictions, row_losses
from prefect_finetune.kinds.classify.engine.rows import Rows, named_column
from prefect_finetune.kinds.classify.engine.scoring import fit_temperature, fit_thresholds, score
from prefect_finetune.kinds.classify.glue import FIXED_TASKS
from prefect_finetune.kinds.classify.probe import Probe, is_one_class_of_a_text, note_name
from prefect_finetune.spec.references import DatasetSchema, Figures, ModelSource
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import cached_note

_IMPOSSIBLE = -100.0
"""The logit of a class that the model lacks."""


@dataclass(kw_only=True)
class ClassifyObjective(HeadedObjective[Rows]):
    schema: DatasetSchema
    outputs: list[int]
    """For each of the data's labels, the network's output that stands for it, or else the place after the last."""
    shift: float = 0.0
    class_weights: NDArray[Any] | None = None
    label_smoothing: float = 0.0
    temperature: float = 1.0
    """`export` divides the output layer by it, so plain transformers gives calibrated probabilities."""
    packer: packing.Packer | None = None

    @property
    def squares_errors(self) -> bool:
        return self.schema.labels is None

    def before_training(self, inputs: Inputs, strategy: Strategy, train: Rows, learned: Indices) -> None:
        """The first rank fits. Every strategy then gives its weights to the others."""
        job = inputs.job
        info = job.dataset.info
        is_first = strategy.accelerator.is_main_process
        if not strategy.sharded:
            strategy.place(self.network)
        has_probe = is_one_class_of_a_text(info) and info.task not in FIXED_TASKS and probe.is_affordable(info)
        if has_probe and is_first and not strategy.sharded:
            splits = {split: inputs.rows(split) for split, each in info.splits.items() if each.labelled}
            fit = partial(probe.fit_baseline, self.network, splits, inputs.dataset, info, strategy)
            cached_note(open_store(job.store), f"datasets/{job.dataset.id}", note_name(job.model.version), fit, Probe)
        if job.options.part(Classifying).head == "probe":
            probe.add_averaging_layer(self.network)
            if is_first:
                probe.start_head(self.network, train, learned, self.outputs, strategy)

    def _start_packing(self, strategy: Strategy, longest: int) -> str | None:
        found = packing.start_packing(self.network, strategy, longest)
        if isinstance(found, str):
            return found
        self.packer = found
        return None

    def _read(self, module: Any, rows: Rows, batch: Indices, device: torch.device) -> torch.Tensor:
        if self.packer:
            inputs = self.packer.inputs(rows.arrays(batch), rows.lengths[batch], device)
        else:
            inputs = rows.inputs(batch, device)
        logits: torch.Tensor = module(**inputs).logits
        if logits.shape[1] in self.outputs:
            logits = functional.pad(logits, (0, 1), value=_IMPOSSIBLE)
        return logits.index_select(1, send(np.array(self.outputs), device)).float() * self.scale + self.shift

    def loss(self, module: Any, rows: Rows, batch: Indices, device: torch.device) -> torch.Tensor:
        labels = send(rows.labels[batch], device)
        weights = None if self.class_weights is None else send(self.class_weights, device)
        return row_losses(
            self.schema, self._read(module, rows, batch, device), labels, weights, self.label_smoothing
        ).sum()

    def logits(self, strategy: Strategy, rows: Rows, some: Indices, advance: Advance = uncounted) -> torch.Tensor:
        """[rows, labels] for some rows in ascending order. It is the same on every rank."""
        run = partial(self._read, self.network, rows, device=strategy.device)
        return strategy.tabulate(run, len(self.outputs), some, rows.lengths, self.padded, advance)

    def score(self, strategy: Strategy, rows: Rows, some: Indices) -> Figures | None:
        logits = self.logits(strategy, rows, some)
        return score(self.schema, logits, rows.labels[some]) if logits.isfinite().all() else None

    def calibrate(self, strategy: Strategy, rows: Rows, some: Indices, session: Session) -> None:
        if self.schema.labels is None:
            return
        logits = self.logits(strategy, rows, some).double()
        labels = torch.from_numpy(rows.labels[some]).double()
        self.temperature = fit_temperature(self.schema, logits, labels)
        if self.schema.multi_label:
            thresholds = fit_thresholds((logits / self.temperature).sigmoid(), labels)
            self.schema = self.schema.model_copy(update={"thresholds": thresholds})
        also = ", and each label has a threshold of its own" if self.schema.multi_label else ""
        session.note(f"Calibrated on {len(some):,} set-aside rows: the temperature is {self.temperature:.2f}{also}.")

    def answers(self, strategy: Strategy, rows: Rows, some: Indices) -> Any:
        logits = self.logits(strategy, rows, some) / self.temperature
        labels = rows.labels[some].astype(np.int64)
        guesses = predictions(self.schema, logits).numpy()
        columns = {
            "label": named_column(self.schema, labels),
            "prediction": named_column(self.schema, guesses),
            "confidence": confidence(self.schema, logits).numpy(),
            "is_right": (guesses == labels).reshape(len(some), -1).all(axis=1),
        }
        return pa.table(columns)

    @torch.no_grad()
    def standardise(self, targets: NDArray[Any], head_is_trained: bool) -> None:
        """Let the network work in standard units: at a fine-tuning's rate, it would never reach 250,000."""
        layer = output_layer(self.network, 1)
        self.shift = 0.0 if layer.bias is None else float(targets.mean())
        self.scale = float(np.sqrt(np.mean((targets - self.shift) ** 2))) or 1.0
        if head_is_trained:
            _transform(layer, 1 / self.scale, -self.shift / self.scale)

    @torch.no_grad()
    def export(self, folder: Path, base: ModelSource) -> None:
        if (self.shift, self.scale) != (0, 1):
            _transform(output_layer(self.network, 1), self.scale, self.shift)
            self.shift, self.scale = 0.0, 1.0
        if self.temperature != 1:
            _transform(output_layer(self.network, len(self.outputs)), 1 / self.temperature, 0)
            self.temperature = 1.0
        for name in ("thresholds", "min_confidence"):  # those of the model that this one started from
            vars(self.network.config).pop(name, None)
        if self.min_confidence is not None:
            self.network.config.min_confidence = self.min_confidence
        if thresholds := self.schema.thresholds:
            self.network.config.thresholds = [each for _, each in sorted(zip(self.outputs, thresholds, strict=True))]
        super().export(folder, base)


def _transform(layer: Any, scale: float, shift: float) -> None:
    layer.weight.mul_(scale)
    if layer.bias is not None:
        layer.bias.mul_(scale).add_(shift)
