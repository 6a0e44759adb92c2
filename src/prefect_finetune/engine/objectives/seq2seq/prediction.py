"""A sequence-to-sequence model's outputs as columns."""

from typing import Any

import pyarrow as pa

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objectives.seq2seq.files import Seq2SeqFiles
from prefect_finetune.engine.sampling import Prompt
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.spec.jobs import PredictJob

_SHARD_OUTPUTS = {"cpu": 64, "cuda": 1024}
_COLUMNS = pa.schema({"sample": pa.int64(), "prediction": pa.large_string(), "finish_reason": pa.string()})


class Predictor:
    def __init__(self, job: PredictJob, inputs: Inputs, strategy: Strategy, session: Session) -> None:
        assert isinstance(inputs.files, Seq2SeqFiles)
        self._options, self._strategy, self._rows = job.predicting, strategy, inputs.rows("test")
        self._model = inputs.files.for_running(inputs.max_length, strategy)
        self.was_cut = self._rows.was_cut
        self.outputs_per_row = job.predicting.samples
        self.shard_rows = max(1, _SHARD_OUTPUTS[strategy.device.type] // self.outputs_per_row)

    def __call__(self, rows: Indices) -> Any:
        samples = range(self.outputs_per_row)
        prompts = [Prompt(self._rows.row(row).tolist(), row, sample) for row in rows.tolist() for sample in samples]
        written = iter(self._model.write(self._strategy, [each for each in prompts if each.tokens], self._options))
        cells = ((each.sample, *(next(written) if each.tokens else (None, "no_prompt"))) for each in prompts)
        return pa.table(list(map(list, zip(*cells, strict=True))), schema=_COLUMNS)
