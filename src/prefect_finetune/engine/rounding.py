"""Noticing a model that 16 bits do not suit, such as a small Pythia in bf16, whose logits are in the thousands."""

from typing import Any

import numpy as np
import torch

from prefect_finetune.engine.model import Model
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import Tokens

_ROWS = 4
_TOLERANCE = 0.1
"""Of the loss, or of 1 if the loss is lower."""


@torch.no_grad()
def warn_of_rounding(model: Model[Any], rows: Tokens, strategy: Strategy, session: Session) -> None:
    """For a whole network in fp32, before a strategy wraps it."""
    chosen = np.arange(min(_ROWS, len(rows)))

    def loss() -> float:
        summed = sum(model.loss(model.network, rows, row, strategy.device).item() for row in chosen[:, None])
        return summed / model.targets(rows, chosen) / model.scale**2

    model.network.to(strategy.device).eval()
    exact = loss()
    with strategy.autocast():
        rounded = loss()
    if abs(rounded - exact) > _TOLERANCE * max(exact, 1):
        session.warn(
            f"precision: {strategy.layout.precision} changes this model's loss on the first rows from {exact:.2f} to "
            f"{rounded:.2f}, so it may train badly. Set precision=fp32."
        )
