"""Each text's entities, as spans of its characters."""

from typing import Any

import pyarrow as pa

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objectives.tokens.files import TokensFiles
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.spec.jobs import PredictJob

SPANS = pa.list_(
    pa.struct(
        {"start": pa.int64(), "end": pa.int64(), "label": pa.string(), "text": pa.string(), "confidence": pa.float64()}
    )
)


class Predictor:
    shard_rows = 4096
    outputs_per_row = 1
    was_cut = None  # a long text is read in windows

    def __init__(self, job: PredictJob, inputs: Inputs, strategy: Strategy, session: Session) -> None:
        assert isinstance(inputs.files, TokensFiles)
        self._strategy, self._rows = strategy, inputs.rows("test")
        self._model = inputs.files.for_running(job, inputs.max_length, strategy)
        self._model.enable_packing(strategy, [self._rows], session)

    def __call__(self, rows: Indices) -> Any:
        marked = zip(self._rows.texts(rows), self._model.mark(self._strategy, self._rows, rows), strict=True)
        return pa.table({"prediction": pa.array([spans if text else None for text, spans in marked], SPANS)})
