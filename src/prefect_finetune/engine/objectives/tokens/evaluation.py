"""A model's entities for every held-out text, beside a dictionary's."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objectives.tokens.files import TokensFiles
from prefect_finetune.engine.objectives.tokens.prediction import SPANS
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import chunks_of
from prefect_finetune.formatting import listed
from prefect_finetune.kinds.tokens.dictionary import Dictionary
from prefect_finetune.kinds.tokens.metrics import Entities
from prefect_finetune.spec.jobs import EvaluateJob


def evaluate(job: EvaluateJob, inputs: Inputs, strategy: Strategy, session: Session, output: Path) -> dict[str, Any]:
    assert isinstance(inputs.files, TokensFiles)
    info, model = job.dataset.info, inputs.files.for_running(job, inputs.max_length, strategy)
    if unknown := sorted(set(info.labels or ()) - {kind for _, kind in model.tags}):
        session.caveat("missing tags", f"The model has no tags for {listed(unknown)}, so it misses all such entities.")
    splits, (column,) = {split: inputs.rows(split) for split in info.held_out}, info.text_columns
    model.enable_packing(strategy, splits.values(), session)
    advance = session.counting(total := sum(len(rows.lengths) for rows in splits.values()))
    marked = {split: model.mark(strategy, rows, np.arange(len(rows)), advance) for split, rows in splits.items()}
    advance(total)
    if not strategy.accelerator.is_main_process:
        return {}

    chunks = chunks_of(inputs.dataset / "train.parquet", [column, "label"]) if "train" in info.splits else ()
    dictionary = Dictionary((row for each in chunks for row in zip(*each, strict=True)), column)
    metrics, baseline = {}, {}
    for split, rows in splits.items():
        numbers, texts, truth = (rows.table[name].to_pylist() for name in ("idx", column, "label"))
        looked_up = list(map(dictionary.mark, texts))
        metrics[split] = Entities.of(numbers, texts, truth, marked[split]).figures()
        baseline[split] = Entities.of(numbers, texts, truth, looked_up).figures()
        table = rows.table.append_column("prediction", pa.array(marked[split], SPANS))
        table = table.append_column("dictionary", pa.array(looked_up, table["label"].type))
        pq.write_table(table, output / "predictions" / f"{split}.parquet")
    sizes = {split: len(rows) for split, rows in splits.items()}
    return {"metrics": metrics, "baseline": baseline if "train" in info.splits else {}, "predictions": sizes}
