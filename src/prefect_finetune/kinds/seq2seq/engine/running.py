"""What an encoder-decoder model writes for sources, and its losses on their targets."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.running import EngineParts, Scored, Scorer, Writer
from prefect_finetune.engine.sampling import Prompt
from prefect_finetune.engine.session import Advance
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.seq2seq.engine.files import Seq2SeqFiles
from prefect_finetune.kinds.seq2seq.engine.objective import Seq2SeqObjective
from prefect_finetune.kinds.seq2seq.metrics import OF_TEXTS, outcomes_of
from prefect_finetune.scores.outcomes import Outputs
from prefect_finetune.spec.parameters import Generation
from prefect_finetune.spec.references import Figures


class _Written(NamedTuple):
    losses: list[float]
    """Each is summed over a row's target."""
    texts: list[str]
    reasons: list[str]


class Seq2SeqScorer(Scorer[_Written]):
    model: Seq2SeqObjective

    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        super().__init__(inputs, strategy)
        longest = max(int(rows.target_lengths(slice(None)).max()) for rows in self.splits.values())
        self._generation = Generation(
            max_new_tokens=self.scoring.max_new_tokens or max(self.scoring.answer_tokens, longest)
        )
        if self.scoring.answer_rows is not None:
            self.session.warn(
                "answer_rows does not apply here, and every row is answered. To score fewer, set max_eval_rows."
            )

    def run_split(self, split: str, whose: str, advance: Advance) -> _Written:
        rows = self.splits[split]
        losses = self.model.row_losses(self.strategy, rows, np.arange(len(rows)))
        if not math.isfinite(sum(losses)):
            raise NonFiniteLoss.in_outputs(whose)
        prompts = [Prompt(rows.source(row).tolist()) for row in range(len(rows))]
        texts, reasons = zip(*self.model.write(self.strategy, prompts, self._generation, advance), strict=True)
        cut = reasons.count("length")
        if cut > 0.01 * len(rows):
            self.session.caveat(
                "answer length",
                f"{whose} reached max_new_tokens ({self._generation.max_new_tokens}) in {cut:,} of the {len(rows):,} "
                f"rows of {split}. Raise it if the targets are that long.",
            )
        return _Written(losses, list(texts), list(reasons))

    def judge(self, split: str, given: _Written, base: _Written | None) -> Scored:
        stored = pq.read_table(self.inputs.dataset / f"{split}.parquet", columns=["idx", "source", "label"]).to_pydict()
        tokens = self.splits[split].target_lengths(slice(None))
        outputs = Outputs(stored["idx"], stored["source"], stored["label"], given.texts)
        figures: Figures = {"rows": len(tokens)}
        figures |= {name: outcomes_of(outputs, name, self.info.multi_label).score(name) for name in OF_TEXTS}
        figures["loss"] = sum(given.losses) / int(tokens.sum())
        columns = {"prediction": given.texts, "finish_reason": given.reasons, "tokens": tokens}
        return Scored(figures, pa.table(stored | columns | {"loss": given.losses / tokens}))


class Seq2SeqPredictor(Writer):
    model: Seq2SeqObjective

    def write(self, prompts: list[Prompt]) -> Iterable[dict[str, str]]:
        written = self.model.write(self.strategy, prompts, self.options)
        return [{"prediction": text, "finish_reason": reason} for text, reason in written]


ENGINE = EngineParts(Seq2SeqFiles, Seq2SeqScorer, Seq2SeqPredictor)
