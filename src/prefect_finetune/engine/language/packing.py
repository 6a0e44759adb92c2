"""A language model's logits for chosen tokens, from packed rows or from padded ones."""

from collections.abc import Sequence
from inspect import signature
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast import trial
from prefect_finetune.engine.fast.attention import Pack
from prefect_finetune.engine.fast.transfer import send
from prefect_finetune.engine.strategy import Strategy

_WINDOWS = ("sliding_window", "attention_chunk_size")
_TRIAL_TOKENS = 16


def packed_logits(module: Any, rows: Sequence[NDArray[Any]], wanted: torch.Tensor) -> torch.Tensor:
    """[wanted, vocabulary], for positions in the rows laid end to end."""
    return logits_of(module, np.concatenate(rows), Pack(list(map(len, rows)), wanted.device), wanted)


def logits_of(module: Any, tokens: NDArray[Any], pack: Pack, wanted: torch.Tensor | Literal[0]) -> torch.Tensor:
    """0 wants all positions."""
    ids, positions = send(np.stack([tokens, pack.positions])[:, None], pack.device)
    logits: torch.Tensor = module(
        input_ids=ids, position_ids=positions, pack=pack, logits_to_keep=wanted, use_cache=False
    ).logits
    return logits.squeeze(0)  # indexing would fill and copy a second tensor of this size on the way back


def padded_logits(module: Any, rows: Sequence[NDArray[Any]], wanted: torch.Tensor) -> torch.Tensor:
    """The same, from the stock forward pass."""
    lengths = np.array(list(map(len, rows)))
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(real.shape, dtype=np.int64)
    ids[real] = np.concatenate(rows)
    inputs, mask, cells = (send(array, wanted.device) for array in (ids, real.astype(np.int64), np.flatnonzero(real)))
    logits: torch.Tensor = module(input_ids=inputs, attention_mask=mask, use_cache=False).logits
    return logits.flatten(0, 1)[cells[wanted]]


def has_window(network: Any, length: int) -> bool:
    """Whether a row of this length has tokens that cannot see its start."""
    return any(0 < (getattr(network.config.get_text_config(), name, None) or 0) < length for name in _WINDOWS)


def start_packing(network: Any, strategy: Strategy, longest: int) -> str | None:
    """As `trial.start_packing`."""
    if "logits_to_keep" not in signature(network.forward).parameters:
        return trial.FIXED_ATTENTION
    if has_window(network, longest):
        return "its attention window is shorter than the longest row"

    def second(rows: list[Indices]) -> torch.Tensor:
        return torch.arange(len(rows[1]), device=strategy.device) + len(rows[0])

    return trial.start_packing(
        network,
        strategy,
        min(longest, _TRIAL_TOKENS),
        lambda rows: padded_logits(network, rows, second(rows)),
        lambda rows: packed_logits(network, rows, second(rows)),
    )
