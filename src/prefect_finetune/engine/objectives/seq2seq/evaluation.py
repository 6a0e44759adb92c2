"""What a model and its base write for every held-out source, and their losses."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from prefect_finetune.engine.baseline import beside_base
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objectives.seq2seq.files import Seq2SeqFiles
from prefect_finetune.engine.sampling import Prompt
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.seq2seq.metrics import OF_TEXTS, outcomes_of
from prefect_finetune.scores.outcomes import Outputs
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.spec.parameters import Generation
from prefect_finetune.spec.references import Figures


def evaluate(job: EvaluateJob, inputs: Inputs, strategy: Strategy, session: Session, output: Path) -> dict[str, Any]:
    assert isinstance(inputs.files, Seq2SeqFiles)
    model = inputs.files.for_running(inputs.max_length, strategy)
    longest = max(int(inputs.rows(split).target_lengths(slice(None)).max()) for split in job.dataset.info.held_out)
    options = Generation(max_new_tokens=job.scoring.max_new_tokens or max(job.scoring.answer_tokens, longest))

    if job.scoring.answer_rows is not None:
        session.warn("answer_rows does not apply here, and every row is answered. To score fewer, set max_eval_rows.")

    def score(split: str, whose: str, advance: Callable[[int], None]) -> tuple[Figures, dict[str, Any]]:
        rows = inputs.rows(split)
        losses, tokens = model.row_losses(strategy, rows, every := np.arange(len(rows))), rows.target_lengths(every)
        if not math.isfinite(sum(losses)):
            raise NonFiniteLoss.in_outputs(whose)
        prompts = [Prompt(rows.source(row).tolist()) for row in range(len(rows))]
        texts, reasons = map(list, zip(*model.write(strategy, prompts, options, advance), strict=True))
        if (cut := reasons.count("length")) > 0.01 * len(rows):
            session.caveat(
                "answer length",
                f"{whose} reached max_new_tokens ({options.max_new_tokens}) in {cut:,} of the {len(rows):,} rows of "
                f"{split}. Raise it if the targets are that long.",
            )
        given = pq.read_table(inputs.dataset / f"{split}.parquet", columns=["idx", "source", "label"]).to_pydict()
        written = Outputs(given["idx"], given["source"], given["label"], texts)
        figures: Figures = {"rows": len(rows)} | {name: outcomes_of(written, name).score(name) for name in OF_TEXTS}
        columns = {"prediction": texts, "finish_reason": reasons, "tokens": tokens, "loss": losses / tokens}
        return figures | {"loss": sum(losses) / int(tokens.sum())}, given | columns

    return beside_base(model, inputs, strategy, output, score)
