"""A classifier's outputs as columns, the label and each class's probability, and its scores."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.running import EngineParts, Predictor, Scored, Scorer
from prefect_finetune.engine.session import Advance
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import chunks_of
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.classify import Deciding
from prefect_finetune.kinds.classify.engine.breakdown import break_down
from prefect_finetune.kinds.classify.engine.files import ClassifyFiles
from prefect_finetune.kinds.classify.engine.losses import confidence, predictions, probabilities
from prefect_finetune.kinds.classify.engine.objective import ClassifyObjective
from prefect_finetune.kinds.classify.engine.rows import named_column, read_labels
from prefect_finetune.kinds.classify.engine.scoring import baseline, labelled_outcomes, score
from prefect_finetune.kinds.classify.metrics import BREAKDOWN_FILE, Breakdown
from prefect_finetune.spec.references import DatasetSchema


def _prediction_columns(schema: DatasetSchema, logits: torch.Tensor) -> dict[str, Any]:
    guesses = predictions(schema, logits).numpy()
    names = schema.labels
    if names is None:
        return {"prediction": guesses}
    chances = probabilities(schema, logits).numpy()
    columns = {"prediction": named_column(schema, guesses)}
    columns |= {f"p({name})": chances[:, index] for index, name in enumerate(names)}
    return columns | {"confidence": confidence(schema, logits).numpy()}


def _likeliest(schema: DatasetSchema, logits: torch.Tensor, count: int) -> dict[str, Any]:
    chances, indices = probabilities(schema, logits).sort(dim=1, descending=True, stable=True)
    columns = {}
    for place in range(min(count, logits.shape[1])):
        columns[f"top_{place + 1}"] = pa.array(schema.labels).take(indices[:, place].numpy())
        columns[f"top_{place + 1}_probability"] = chances[:, place].numpy()
    return columns


def _require_finite(logits: torch.Tensor, inputs: Inputs) -> torch.Tensor:
    if not logits.isfinite().all():
        raise NonFiniteLoss.in_outputs(f'"{inputs.job.model.name}"')
    return logits


class ClassifyScorer(Scorer[torch.Tensor]):
    model: ClassifyObjective

    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        super().__init__(inputs, strategy)
        self._breakdowns: dict[str, Breakdown] = {}

    def run_split(self, split: str, whose: str, advance: Advance) -> torch.Tensor:
        rows = self.splits[split]
        return _require_finite(self.model.logits(self.strategy, rows, np.arange(len(rows)), advance), self.inputs)

    def _table(self, split: str, logits: torch.Tensor) -> Any:
        schema = self.model.schema
        source = pq.read_table(self.inputs.dataset / f"{split}.parquet")
        columns = {name: source[name] for name in ("idx", *schema.text_columns, "label")}
        names = schema.labels
        if names and schema.multi_label:
            labels = [None if row is None else [names[index] for index in row] for row in source["label"].to_pylist()]
            columns["label"] = pa.array(labels, pa.list_(pa.string()))
        elif names:
            columns["label"] = pa.array(names).take(source["label"])
        columns |= _prediction_columns(schema, logits)
        if self.splits[split].was_cut.any():
            columns["cut"] = self.splits[split].was_cut
        return pa.table(columns)

    def judge(self, split: str, given: torch.Tensor, base: object) -> Scored:
        table = self._table(split, given)
        if not self.info.splits[split].labelled:
            return Scored(None, table)
        schema = self.model.schema
        dataset = self.inputs.dataset
        labels = read_labels(dataset, split, schema)
        own = labelled_outcomes(schema, given, labels)
        self._breakdowns[split] = break_down(dataset / f"{split}.parquet", schema, given, labels, own)
        constant = baseline(schema, own, read_labels(dataset, "train", schema)) if "train" in self.info.splits else None
        return Scored(score(schema, given, labels), table, constant)

    def write_extras(self, own: object, base: object, output: Path) -> None:
        breakdowns = {split: each.model_dump() for split, each in self._breakdowns.items()}
        (output / BREAKDOWN_FILE).write_text(json.dumps(breakdowns))


class ClassifyPredictor(Predictor):
    model: ClassifyObjective

    @cached_property
    def _is_empty(self) -> NDArray[np.bool_]:
        chunks = chunks_of(self.inputs.dataset / "test.parquet", self.info.text_columns)
        return np.fromiter((not any(row) for texts in chunks for row in zip(*texts, strict=True)), dtype=bool)

    def __call__(self, rows: Indices) -> Any:
        logits = _require_finite(self.model.logits(self.strategy, self.rows, rows), self.inputs)
        options = self.options.part(Deciding)
        columns = _prediction_columns(self.model.schema, logits)
        if options.top_k:
            columns |= _likeliest(self.model.schema, logits, options.top_k)
        empty = self._is_empty[rows]
        threshold = self.model.min_confidence if options.min_confidence is None else options.min_confidence
        unsure = columns["confidence"] < threshold if threshold else np.zeros_like(empty)
        # A row without text keeps its place and gets no outputs. An unsure one lacks only the prediction.
        table = pa.table(columns).take(pa.array(np.arange(len(rows)), mask=empty))
        table = table.set_column(0, "prediction", table["prediction"].take(pa.array(np.arange(len(rows)), mask=unsure)))
        reasons = pa.array(np.where(empty, "no_text", "low_confidence"), pa.string(), mask=~(empty | unsure))
        return table.append_column("reason", reasons) if self._is_empty.any() or threshold else table


ENGINE = EngineParts(ClassifyFiles, ClassifyScorer, ClassifyPredictor)
