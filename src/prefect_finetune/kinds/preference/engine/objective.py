"""The DPO loss: the chosen answer's log-probability should gain on the rejected one's, relative to the reference."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.session import Advance, uncounted
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import send
from prefect_finetune.kinds.chat.engine.objective import ChatObjective
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.kinds.preference.engine.rows import Pairs
from prefect_finetune.kinds.preference.metrics import mean_scores
from prefect_finetune.spec.references import Figures


@dataclass(kw_only=True)
class PreferenceObjective(ChatObjective):
    needs_reference = True

    beta: float

    def _log_probs(self, module: Any, rows: Conversations, batch: Indices, device: torch.device) -> torch.Tensor:
        """[pairs, 2]: of the chosen and the rejected answer, summed over their tokens."""
        assert isinstance(rows, Pairs)
        sides = np.column_stack([2 * batch, 2 * batch + 1]).ravel()
        counts = [int(rows.sides.row(side, "answers").sum()) for side in sides.tolist()]
        losses = self._token_losses(module, rows.sides, sides, device)
        return -torch.stack([each.sum() for each in losses.split(counts)]).view(-1, 2)

    def targets(self, rows: Conversations, batch: Indices) -> int:
        return len(batch)

    def loss(self, module: Any, rows: Conversations, batch: Indices, device: torch.device) -> torch.Tensor:
        if not isinstance(rows, Pairs):  # but rows to replay
            return super().loss(module, rows, batch, device)
        log_probs = self._log_probs(module, rows, batch, device)
        if rows.reference is None:  # a trace of memory or a check of rounding, both of which come before it
            return -log_probs.sum()
        gains = log_probs - send(rows.reference[batch], device)
        return -functional.logsigmoid(self.beta * (gains[:, 0] - gains[:, 1])).sum()

    def log_probs(self, strategy: Strategy, rows: Conversations, some: Indices, advance: Advance) -> torch.Tensor:
        """The same for `some` of the pairs, on every rank."""
        run = partial(self._log_probs, self.network, rows, device=strategy.device)
        return strategy.tabulate(run, 2, some, rows.lengths, self.padded, advance)

    def row_outputs(self, strategy: Strategy, rows: Conversations, advance: Advance) -> torch.Tensor:
        return self.log_probs(strategy, rows, np.arange(len(rows)), advance)

    def margins(self, log_probs: NDArray[Any], reference: NDArray[Any]) -> NDArray[Any]:
        gains = log_probs.astype(np.float64) - reference
        return np.asarray(self.beta * (gains[:, 0] - gains[:, 1]))

    def score(self, strategy: Strategy, rows: Conversations, some: Indices) -> Figures | None:
        assert rows.reference is not None
        margins = self.margins(self.log_probs(strategy, rows, some, uncounted).numpy(), rows.reference[some])
        return mean_scores(margins) if np.isfinite(margins).all() else None
