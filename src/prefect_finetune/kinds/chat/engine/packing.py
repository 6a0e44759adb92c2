"""A language model's logits for chosen tokens, from packed rows or from padded ones."""

from collections.abc import Sequence
from inspect import signature
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch._subclasses.fake_tensor import is_fake

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast import trial
from prefect_finetune.engine.fast.attention import Pack
from prefect_finetune.engine.fast.prefixes import pack_sharing_prefixes
from prefect_finetune.engine.fast.states import logits_at, padded
from prefect_finetune.engine.strategy import Strategy

_WINDOWS = ("sliding_window", "attention_chunk_size")
_TRIAL_TOKENS = 16


def _pack(module: Any, rows: Sequence[NDArray[Any]], device: torch.device) -> Pack:
    is_trace = is_fake(next(module.parameters()))  # which must count the memory of rows that share nothing
    return Pack(list(map(len, rows)), device) if is_trace else pack_sharing_prefixes(rows, device)


def packed_logits(module: Any, rows: Sequence[NDArray[Any]], wanted: torch.Tensor) -> torch.Tensor:
    """[wanted, vocabulary], for positions in the rows laid end to end."""
    pack = _pack(module, rows, wanted.device)
    return logits_of(module, np.concatenate(rows), pack, pack.locate(wanted))


def logits_of(module: Any, tokens: NDArray[Any], pack: Pack, wanted: torch.Tensor | Literal[0]) -> torch.Tensor:
    """0 wants all positions."""
    ids, positions = pack.inputs(tokens, pack.positions)
    logits: torch.Tensor = module(
        input_ids=ids, position_ids=positions, pack=pack, logits_to_keep=wanted, use_cache=False
    ).logits
    return logits.squeeze(0)  # indexing would fill and copy a second tensor of this size on the way back


def padded_logits(module: Any, rows: Sequence[NDArray[Any]], wanted: torch.Tensor) -> torch.Tensor:
    """The same, from the stock forward pass."""
    inputs, mask, cells = padded(np.concatenate(rows), np.array(list(map(len, rows))), 0, wanted.device)
    return logits_at(module, cells[wanted], input_ids=inputs, attention_mask=mask)


def logits_for(module: Any, rows: Sequence[NDArray[Any]], wanted: torch.Tensor, is_padded: bool) -> torch.Tensor:
    return (padded_logits if is_padded else packed_logits)(module, rows, wanted)


@torch.no_grad()
def head_gives_logits(network: Any, strategy: Strategy) -> bool:
    """Whether the logits are a plain product, which the model neither scales nor caps. Every rank must call this."""
    head = network.get_output_embeddings()
    seen = list[Any]()
    pack = Pack([1], strategy.device)
    if not isinstance(head, torch.nn.Linear) or head.bias is not None:
        return False
    ids, positions = pack.inputs(pack.positions, pack.positions)
    with head.register_forward_hook(lambda _, __, output: seen.append((output, output._version))), strategy.autocast():
        logits = network(input_ids=ids, position_ids=positions, pack=pack, use_cache=False).logits
    return any(logits is output and logits._version == version for output, version in seen)


def has_window(network: Any, length: int) -> bool:
    """Whether a row of this length has tokens that cannot see its start."""
    return any(0 < (getattr(network.config.get_text_config(), name, None) or 0) < length for name in _WINDOWS)


def _obstacle(network: Any, longest: int, budget: int) -> str | None:
    """Return a reason against packing that a trial on short rows would not show."""
    config = network.config.get_text_config()
    if "logits_to_keep" not in signature(network.forward).parameters:
        return trial.FIXED_ATTENTION
    if any(hasattr(module, "A_log") for module in network.modules()):  # the decay of Mamba and its relatives
        return "its recurrent layers would carry one row into the next"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its attention scores, which fused attention cannot do"
    if 0 < (getattr(config, "attention_chunk_size", None) or 0) < longest:
        return "it attends in chunks that are shorter than the longest row"
    if getattr(config, "attn_temperature_tuning", False) and max(longest, budget) > config.floor_scale:
        return f"it scales its attention after {config.floor_scale:,} tokens of a micro-batch"
    return None


def start_packing(network: Any, strategy: Strategy, longest: int) -> str | None:
    """Switch the network to packed rows, or say why it cannot take them. Every rank must call this."""
    if obstacle := _obstacle(network, longest, strategy.layout.micro_batch_tokens):
        return obstacle
    window = getattr(network.config.get_text_config(), "sliding_window", None)

    def second(rows: list[Indices]) -> torch.Tensor:
        return torch.arange(len(rows[1]), device=strategy.device) + len(rows[0])

    def packed(rows: list[Indices]) -> torch.Tensor:
        pack = _pack(network, rows, strategy.device)
        logits = logits_of(network, np.concatenate(rows), pack, pack.locate(second(rows)))
        if window and window < longest and window not in pack.windows:
            raise ValueError("its sliding window is only in its mask")
        return logits

    length = min(longest, _TRIAL_TOKENS)
    return trial.start_packing(
        network, strategy, length, lambda rows: padded_logits(network, rows, second(rows)), packed
    )
