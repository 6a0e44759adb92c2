"""The fast path's check of itself against the stock forward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast.attention import PACKED, STOCK
from prefect_finetune.engine.fast.dropout import cheapen_dropout
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import sum_over_ranks

FIXED_ATTENTION = "its attention cannot be replaced"
Forward = Callable[[list[Indices]], torch.Tensor]
"""From rows of tokens, the outputs for the second."""


@torch.no_grad()
def start_packing(network: Any, strategy: Strategy, length: int, stock: Forward, packed: Forward) -> str | None:
    """Switch the network to packed rows, or say why it cannot take them. Every rank must call this."""
    if network.config._attn_implementation != STOCK:
        return FIXED_ATTENTION
    network.eval()
    tokens = np.random.RandomState(0).randint(network.config.get_text_config().vocab_size, size=(3, length))
    row, neighbours = tokens[0], tokens[1:, : max(1, length * 3 // 4)]
    with strategy.autocast():
        expected = stock([neighbours[0], row]).float()
        network.set_attn_implementation(PACKED)
        if network.config._attn_implementation != PACKED:
            return FIXED_ATTENTION
        try:
            one, another = (packed([each, row, each]).float() for each in neighbours)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            network.set_attn_implementation(STOCK)
            return f"packed rows failed in a trial ({error})"
    rounding = max(float(expected.abs().max()), 0.25) * (1e-4 if strategy.dtype == torch.float32 else 0.1)
    # With the shapes unchanged there is next to no rounding, so a leak shows even in 16 bits.
    agrees = ((one - another).abs().max() <= rounding / 100) & ((one - expected).abs().max() <= rounding)
    if sum_over_ranks(strategy.accelerator, (~agrees & expected.isfinite().all()).long()):
        network.set_attn_implementation(STOCK)
        return "packed rows changed its outputs in a trial"
    if strategy.device.type == "cpu":
        cheapen_dropout(network)
    if hasattr(network, "peft_config") and not strategy.sharded:
        from prefect_finetune.engine.fast.adapters import fuse_adapters  # peft is slow to import

        fuse_adapters(network)
    return None
