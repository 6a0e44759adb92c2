"""Each text's vector."""

from typing import Any

import numpy as np
import pyarrow as pa

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objectives.embeddings.files import EmbeddingsFiles
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.spec.jobs import PredictJob


class Predictor:
    shard_rows = 4096
    outputs_per_row = 1

    def __init__(self, job: PredictJob, inputs: Inputs, strategy: Strategy, session: Session) -> None:
        assert isinstance(inputs.files, EmbeddingsFiles)
        self._strategy, self._rows = strategy, inputs.rows("test")
        self._model = inputs.files.for_running(inputs.max_length, strategy)
        self._model.enable_packing(strategy, [self._rows], session)
        self._sequences = self._rows.bounds[:-1] if job.predicting.embed_as == "query" else self._rows.bounds[1:] - 1
        self.was_cut = self._rows.was_cut[self._sequences]

    def __call__(self, rows: Indices) -> Any:
        if not np.isfinite(vectors := self._model.vectors(self._strategy, self._rows, self._sequences[rows])).all():
            raise NonFiniteLoss.in_outputs()
        kept = [
            each if self._rows.has_text(n) else None for n, each in zip(self._sequences[rows], vectors, strict=True)
        ]
        return pa.table({"prediction": pa.array(kept, pa.list_(pa.float32()))})
