"""A language model's objective: the cross-entropy of answer tokens, each with the same weight."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast.attention import PACKED, STOCK
from prefect_finetune.engine.fast.loss import losses_for_logits, token_losses
from prefect_finetune.engine.objective import Objective
from prefect_finetune.engine.session import Advance, uncounted
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import send, sum_over_ranks
from prefect_finetune.kinds.chat.engine import packing
from prefect_finetune.kinds.chat.engine.chat import Chat
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.spec.references import Figures, ModelSource

_WINDOW_ROWS = 1024
_LARGEST_EXPONENT = 700


class RowLosses(NamedTuple):
    tokens: Indices
    """Of each row's answers."""
    sums: NDArray[np.float64]
    total: float

    def figures(self) -> Figures:
        tokens = int(self.tokens.sum())
        loss = self.total / tokens
        perplexity = math.exp(min(loss, _LARGEST_EXPONENT))
        return {"rows": len(self.tokens), "tokens": tokens, "loss": loss, "perplexity": perplexity}


@dataclass(kw_only=True)
class ChatObjective(Objective[Conversations]):
    generation_config: Any
    """Its end tokens include the one that closes an answer."""
    limit: int
    chat: Chat
    fuses_head: bool = False
    """Whether the head can give losses in place of logits, as long as it needs no gradient itself."""

    def _start_packing(self, strategy: Strategy, longest: int) -> str | None:
        is_packed = self.network.config._attn_implementation == PACKED  # a base is scored in its adapter's network
        obstacle = None if is_packed else packing.start_packing(self.network, strategy, longest)
        self.fuses_head = obstacle is None and packing.head_gives_logits(self.network, strategy)
        return obstacle

    def unpack(self) -> None:
        if not self.padded:
            self.network.set_attn_implementation(STOCK)
            self.padded = True

    def targets(self, rows: Conversations, batch: Indices) -> int:
        return sum(int(rows.row(index, "answers").sum()) for index in batch)

    def _token_losses(
        self, module: Any, rows: Conversations, batch: Indices, device: torch.device, marks: str = "answers"
    ) -> torch.Tensor:
        ids = [rows.row(index) for index in batch]
        answers = np.flatnonzero(np.concatenate([rows.row(index, marks) for index in batch]))
        truth, wanted = send(np.stack([np.concatenate(ids)[answers], answers - 1]), device)
        if self.padded:
            return token_losses(packing.padded_logits(module, ids, wanted), truth)
        head = self.network.get_output_embeddings()
        if self.fuses_head and not (head.weight.requires_grad and torch.is_grad_enabled()):
            with losses_for_logits(head, truth):
                return packing.packed_logits(module, ids, wanted).squeeze(1)
        return token_losses(packing.packed_logits(module, ids, wanted), truth)

    def loss(self, module: Any, rows: Conversations, batch: Indices, device: torch.device) -> torch.Tensor:
        return self._token_losses(module, rows, batch, device).sum()

    @torch.no_grad()
    def row_losses(
        self, strategy: Strategy, rows: Conversations, some: Indices, advance: Advance = uncounted
    ) -> RowLosses:
        """Every rank must call this, and gets the same."""
        self.network.eval()
        windows = []
        for window in np.split(some, range(_WINDOW_ROWS, len(some), _WINDOW_ROWS)):
            totals = torch.zeros(2, len(window), dtype=torch.float64)
            for batch, counts in strategy.share_of(rows.sequences(window), rows.lengths, self.padded):
                with strategy.autocast():
                    losses = self._token_losses(self.network, rows, batch, strategy.device, "scored").cpu().double()
                if counts:
                    tokens = [int(rows.row(each, "scored").sum()) for each in batch]
                    owners = window.searchsorted(rows.owners(batch)).repeat(tokens)
                    totals.index_add_(1, torch.from_numpy(owners), torch.stack([torch.ones_like(losses), losses]))
                advance(len(batch) * strategy.accelerator.num_processes)
            windows.append(sum_over_ranks(strategy.accelerator, totals))
        lengths, sums = torch.cat(windows, dim=1)
        return RowLosses(lengths.long().numpy(), sums.numpy(), sum(float(each[1].sum()) for each in windows))

    def score(self, strategy: Strategy, rows: Conversations, some: Indices) -> Figures | None:
        losses = self.row_losses(strategy, rows, some)
        return losses.figures() if math.isfinite(losses.total) else None

    def export(self, folder: Path, base: ModelSource) -> None:
        self.network.generation_config = self.generation_config
        super().export(folder, base)
        self.generation_config.save_pretrained(folder)
