"""Rows laid end to end with no padding, and attention that keeps them apart."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import sum_over_ranks

PACKED = "packed_rows"
STOCK = "sdpa"
_WINDOWS = ("sliding_window", "attention_chunk_size")


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, row_lengths: Sequence[int] = (), **options: Any
) -> tuple[torch.Tensor, None]:
    """query, key, value: [1, heads, tokens, size]. One mask over all rows would cost the square of their sum."""
    rows = zip(*(each.split(row_lengths or query.shape[2], dim=2) for each in (query, key, value)), strict=True)
    return torch.cat([sdpa_attention_forward(module, q, k, v, None, **options)[0] for q, k, v in rows], dim=1), None


AttentionInterface.register(PACKED, _attention)


def packed_logits(module: Any, rows: Sequence[NDArray[Any]], wanted: torch.Tensor) -> torch.Tensor:
    """[wanted, vocabulary], for positions in the rows laid end to end."""
    ids, positions = (
        torch.from_numpy(np.concatenate(parts, dtype=np.int64))[None].to(wanted.device)
        for parts in (rows, [np.arange(len(row)) for row in rows])
    )
    logits: torch.Tensor = module(
        input_ids=ids, position_ids=positions, row_lengths=tuple(map(len, rows)), logits_to_keep=wanted, use_cache=False
    ).logits
    return logits[0]


def padded_logits(module: Any, rows: Sequence[NDArray[Any]], wanted: torch.Tensor) -> torch.Tensor:
    """The same, from the stock forward pass."""
    lengths = np.array(list(map(len, rows)))
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(real.shape, dtype=np.int64)
    ids[real] = np.concatenate(rows)
    inputs, mask = (torch.from_numpy(array).to(wanted.device) for array in (ids, real))
    logits: torch.Tensor = module(input_ids=inputs, attention_mask=mask.long(), use_cache=False).logits
    return logits.flatten(0, 1)[mask.flatten().nonzero()[wanted, 0]]


@torch.no_grad()
def start_packing(network: Any, strategy: Strategy, longest: int) -> str | None:
    """Switch the network to packed rows, or say why it cannot take them. Every rank must call this."""
    config = network.config.get_text_config()
    if network.config._attn_implementation != STOCK or "logits_to_keep" not in signature(network.forward).parameters:
        return "its attention cannot be replaced"
    if any(0 < (getattr(config, name, None) or 0) < longest for name in _WINDOWS):
        return "its attention window is shorter than the longest row"

    network.eval()
    first, other, second = np.random.RandomState(0).randint(config.vocab_size, size=(3, min(longest, 8)))
    wanted = torch.arange(len(second), device=strategy.device)
    with strategy.autocast():
        alone = padded_logits(network, [second], wanted).float()
        network.set_attn_implementation(PACKED)
        if network.config._attn_implementation != PACKED:
            return "its attention cannot be replaced"
        one, another = (packed_logits(network, [row, second], wanted + len(row)).float() for row in (first, other))
    rounding = float(alone.abs().max()) * (1e-4 if strategy.dtype == torch.float32 else 0.1)
    # With the shapes unchanged there is next to no rounding, so a leak shows even in 16 bits.
    leak, error = (one - another).abs().max(), (one - alone).abs().max()
    if sum_over_ranks(strategy.accelerator, ((leak > rounding / 100) | (error > rounding)).long()):
        network.set_attn_implementation(STOCK)
        return "packed rows changed its outputs in a trial"
    return None
