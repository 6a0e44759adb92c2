"""A language model's objective: the cross-entropy of answer tokens, each with the same weight."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices, Schedule
from prefect_finetune.engine.fast.attention import PACKED, STOCK
from prefect_finetune.engine.fast.loss import losses_for_logits, token_losses
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objective import Objective, Step, Term
from prefect_finetune.engine.session import Advance, uncounted
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import sum_over_ranks
from prefect_finetune.kinds.chat.engine import packing
from prefect_finetune.kinds.chat.engine.chat import Chat
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.spec.parameters import Recipe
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


class Replayed(NamedTuple):
    """General rows, some of which every step learns beside its own."""

    rows: Conversations
    schedule: Schedule
    fraction: float


@dataclass(kw_only=True)
class ChatObjective(Objective[Conversations]):
    generation_config: Any
    """Its end tokens include the one that closes an answer."""
    limit: int
    chat: Chat
    fuses_head: bool = False
    """Whether the head can give losses in place of logits."""
    is_trained: bool = False
    """Whether this job trains it."""
    replayed: Replayed | None = None

    def before_training(self, inputs: Inputs, strategy: Strategy, train: Conversations, learned: Indices) -> None:
        self.is_trained = True
        replay = inputs.job.extras.replay
        if replay and inputs.replay:
            recipe = inputs.job.options.part(Recipe)
            count = max(1, round(replay.ratio * min(recipe.batch_size, len(learned))))
            rows = inputs.replay.rows("train")
            schedule = Schedule.of(recipe.model_copy(update={"batch_size": count}), len(rows))
            self.replayed = Replayed(rows, schedule, replay.fraction)

    def step(self, strategy: Strategy, rows: Conversations, schedule: Schedule, number: int) -> Step:
        own = self._task_step(strategy, rows, schedule, number)
        if not self.replayed:
            return own
        # Each is a mean over its own tokens, or long general answers would drown a task's short ones.
        general, order, fraction = self.replayed
        batch = general.sequences(order.batch(number))
        terms = [term._replace(weight=(1 - fraction) * term.weight) for term in own.terms]
        return Step([*terms, Term(general, batch, fraction / general.answer_tokens(batch))], own.figures)

    def _task_step(self, strategy: Strategy, rows: Conversations, schedule: Schedule, number: int) -> Step:
        return super().step(strategy, rows, schedule, number)

    def _start_packing(self, strategy: Strategy, longest: int) -> str | None:
        if self.replayed:
            longest = max(longest, int(self.replayed.rows.lengths.max()))
        is_packed = self.network.config._attn_implementation == PACKED  # a base is scored in its adapter's network
        obstacle = None if is_packed else packing.start_packing(self.network, strategy, longest)
        self.fuses_head = obstacle is None and packing.head_gives_logits(self.network, strategy)
        return obstacle

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        if self.padded:
            yield
            return
        self.network.set_attn_implementation(STOCK)
        self.padded = True
        try:
            yield
        finally:
            self.network.set_attn_implementation(PACKED)
            self.padded = False

    def targets(self, rows: Conversations, batch: Indices) -> int:
        return rows.answer_tokens(batch)

    def _token_losses(
        self, module: Any, rows: Conversations, batch: Indices, device: torch.device, marks: str = "answers"
    ) -> torch.Tensor:
        ids, truth, wanted = rows.marked(batch, device, marks)
        if self.fuses_head and not self.padded:
            with losses_for_logits(self.network.get_output_embeddings(), truth):
                return packing.packed_logits(module, ids, wanted).squeeze(1)
        return token_losses(packing.logits_for(module, ids, wanted, self.padded), truth)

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
