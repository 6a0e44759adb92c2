"""The fast path's check of itself against the stock forward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast import attention, mpnet
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import sum_over_ranks
from prefect_finetune.errors import is_out_of_memory

FIXED_ATTENTION = "its attention cannot be replaced"
Forward = Callable[[list[Indices]], torch.Tensor]
"""From rows of tokens, the outputs for the second."""


def _switch(network: Any) -> Any:
    """Return the module that can replace this network's attention, if either can."""
    if network.config.model_type == "mpnet":
        return mpnet
    is_open = network.config._attn_implementation == attention.STOCK and network._can_set_attn_implementation()
    return attention if is_open else None


def start_packing(network: Any, strategy: Strategy, length: int, stock: Forward, packed: Forward) -> str | None:
    """Switch the network to packed rows, or say why it cannot take them. Every rank must call this."""
    switch = _switch(network)
    if not switch:
        return FIXED_ATTENTION
    if is_fake(next(network.parameters())):  # a trace has no values to compare
        switch.use_packed_attention(network)
    elif obstacle := _try_packing(network, strategy, length, stock, packed):
        switch.use_stock_attention(network)
        return obstacle
    return None


@torch.no_grad()
def _try_packing(network: Any, strategy: Strategy, length: int, stock: Forward, packed: Forward) -> str | None:
    network.eval()
    vocabulary = network.config.get_text_config().vocab_size
    shared = length // 4
    tokens = np.random.RandomState(0).randint(vocabulary, size=(3, length))
    # The rows start alike, and then all part at the same token.
    tokens[:, :shared] = tokens[0, :shared]
    tokens[:, shared] = (tokens[0, shared] + np.arange(3)) % vocabulary
    row, neighbours = tokens[0], tokens[1:, : max(1, length * 3 // 4)]
    with strategy.autocast():
        expected = stock([neighbours[0], row]).float()
        _switch(network).use_packed_attention(network)
        if network.config._attn_implementation != attention.PACKED:
            return FIXED_ATTENTION
        try:
            one, another = (packed([each, row, each]).float() for each in neighbours)
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return f"packed rows failed in a trial ({error})"
    rounding = max(float(expected.abs().max()), 0.25) * (1e-4 if strategy.dtype == torch.float32 else 0.1)
    # With the shapes unchanged there is next to no rounding, so a leak shows even in 16 bits.
    agrees = ((one - another).abs().max() <= rounding / 100) & ((one - expected).abs().max() <= rounding)
    if sum_over_ranks(strategy.accelerator, (~agrees & expected.isfinite().all()).long()):
        return "packed rows changed its outputs in a trial"
    return None
