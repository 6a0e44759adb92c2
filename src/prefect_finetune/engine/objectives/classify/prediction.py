"""A classifier's outputs as columns: the label, and each class's probability."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objectives.classify.files import ClassifyFiles
from prefect_finetune.engine.objectives.classify.losses import confidence, predictions, probabilities
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import chunks_of
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.spec.jobs import PredictJob
from prefect_finetune.spec.parameters import Scoring
from prefect_finetune.spec.references import DatasetSchema, ModelSource


def require_finite(logits: torch.Tensor, model: ModelSource) -> torch.Tensor:
    if not logits.isfinite().all():
        raise NonFiniteLoss.in_outputs(f'"{model.name}"')
    return logits


def prediction_columns(schema: DatasetSchema, logits: torch.Tensor) -> dict[str, Any]:
    guesses = predictions(schema, logits).numpy()
    if (names := schema.labels) is None:
        return {"prediction": guesses}
    if schema.multi_label:
        chosen = pa.array([[names[index] for index in row.nonzero()[0]] for row in guesses], pa.list_(pa.string()))
    else:
        chosen = pa.array(names).take(guesses)
    chances = probabilities(schema, logits).numpy()
    columns = {"prediction": chosen} | {f"p({name})": chances[:, index] for index, name in enumerate(names)}
    return columns | {"confidence": confidence(schema, logits).numpy()}


def _likeliest(schema: DatasetSchema, logits: torch.Tensor, count: int) -> dict[str, Any]:
    chances, indices = probabilities(schema, logits).sort(dim=1, descending=True, stable=True)
    columns = {}
    for place in range(min(count, logits.shape[1])):
        columns[f"top_{place + 1}"] = pa.array(schema.labels).take(indices[:, place].numpy())
        columns[f"top_{place + 1}_probability"] = chances[:, place].numpy()
    return columns


class Predictor:
    shard_rows = 4096
    outputs_per_row = 1

    def __init__(self, job: PredictJob, inputs: Inputs, strategy: Strategy, session: Session) -> None:
        assert isinstance(inputs.files, ClassifyFiles)
        info, self._options = job.dataset.info, job.predicting
        self._source, self._strategy, self._rows = job.model, strategy, inputs.rows("test")
        self._model = inputs.files.for_running(inputs.files.own_schema(info), Scoring(), inputs.max_length, strategy)
        self._model.enable_packing(strategy, [self._rows], session)
        self.was_cut = self._rows.was_cut
        chunks = chunks_of(inputs.dataset / "test.parquet", info.text_columns)
        self._empty = np.fromiter((not any(row) for texts in chunks for row in zip(*texts, strict=True)), dtype=bool)

    def __call__(self, rows: Indices) -> Any:
        logits = require_finite(self._model.logits(self._strategy, self._rows, rows), self._source)
        schema, options, empty = self._model.schema, self._options, self._empty[rows]
        columns = prediction_columns(schema, logits) | (
            _likeliest(schema, logits, options.top_k) if options.top_k else {}
        )
        unsure = columns["confidence"] < options.min_confidence if options.min_confidence else np.zeros_like(empty)
        # A row without text keeps its place and gets no outputs. An unsure one lacks only the prediction.
        table = pa.table(columns).take(pa.array(np.arange(len(rows)), mask=empty))
        table = table.set_column(0, "prediction", table["prediction"].take(pa.array(np.arange(len(rows)), mask=unsure)))
        reasons = pa.array(np.where(empty, "no_text", "low_confidence"), pa.string(), mask=~(empty | unsure))
        return table.append_column("reason", reasons) if self._empty.any() or options.min_confidence else table
