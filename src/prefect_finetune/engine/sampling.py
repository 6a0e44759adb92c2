"""Choosing the next token. A text depends on its prompt and its own seed, and not on the batch or the rank."""

from dataclasses import dataclass

import numpy as np
import torch
from transformers import LogitsProcessor, TopPLogitsWarper

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.strategy.ranks import send
from prefect_finetune.spec.parameters import Generation


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    row: int = 0
    sample: int = 0


class Sampler(LogitsProcessor):
    """A token for each row. transformers would draw for the whole batch from one stream of numbers."""

    def __init__(self, prompts: list[Prompt], options: Generation, device: torch.device) -> None:
        self._options = options
        self._step = 0
        self.finite = torch.tensor(True, device=device)
        self._draws = np.stack(
            [np.random.RandomState([options.seed, p.row, p.sample]).random(options.max_new_tokens) for p in prompts]
        )

    def tokens(self, scores: torch.Tensor, rows: Indices) -> torch.Tensor:
        best, likeliest = scores.max(dim=1)
        self.finite &= best.isfinite().all()
        if not self._options.temperature:
            return likeliest
        scores = scores.float() / self._options.temperature
        if self._options.top_p < 1:
            scores = TopPLogitsWarper(self._options.top_p)(likeliest, scores)
        cumulative = scores.double().softmax(dim=1).cumsum(dim=1)
        draws = self._draws[rows, self._step, None]
        self._step += 1
        return (cumulative <= send(draws, scores.device) * cumulative[:, -1:]).sum(dim=1)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.full_like(scores, -torch.inf).scatter(1, self.tokens(scores, np.arange(len(scores)))[:, None], 0)
