"""Rows laid end to end with no padding, and attention that keeps them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional
from transformers import AttentionInterface

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast.dropout import drop
from prefect_finetune.engine.strategy.ranks import send
from prefect_finetune.planning.memory import KEPT_ATTENTION_TOKENS

PACKED = "packed_rows"
STOCK = "sdpa"
_SHORT_ROW = 64
"""On a CPU, up to here a call for each row costs more than some padding."""


class Pack:
    """Where the rows of one micro-batch lie. Its tensors are made once, for all layers."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths: Indices = np.array(lengths, dtype=np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.longest = int(max(lengths))
        self.tokens = int(sum(lengths))
        self.device = device
        self.owners = np.arange(len(lengths)).repeat(self.lengths)
        self.positions = np.arange(self.tokens) - self.starts[self.owners]
        self.windows: set[int | None] = set()
        """Those that the layers have asked for."""
        self.computed = np.arange(self.tokens)
        """The tokens that the network is given."""

    def inputs(self, *arrays: Indices) -> torch.Tensor:
        """From arrays with a value for each token, the network's inputs: [arrays, 1, computed tokens]."""
        return send(np.stack(arrays).take(self.computed, axis=1)[:, None], self.device)

    def locate(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return these tokens' places in the network's output."""
        return tokens

    @cached_property
    def bounds(self) -> torch.Tensor:
        return send(np.append(self.starts, self.tokens).astype(np.int32), self.device)

    @cached_property
    def grid(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """As [rows, longest]: each cell's token, and whether it is the row's own. Then each token's cell."""
        columns = np.arange(self.longest)
        tokens = self.starts[:, None] + np.minimum(columns, self.lengths[:, None] - 1)
        arrays = tokens.ravel(), columns < self.lengths[:, None], self.owners * self.longest + self.positions
        return send(arrays[0], self.device), send(arrays[1], self.device), send(arrays[2], self.device)

    def attend(self, rule: "Rule", query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Each is [tokens, heads, size], and so is the result."""
        result: torch.Tensor = _choose_kernel(rule, self, query, value)(rule, self, query, key, value)
        return result


@dataclass(frozen=True)
class Rule:
    causal: bool
    reach: int | None
    """How many places away a token may look."""
    scale: float
    dropout: float
    bias: torch.Tensor | None = None
    """[1, heads, longest, longest], which is added to the scores. It is not for a causal rule."""

    def attend(self, query: Any, key: Any, value: Any, real: torch.Tensor | None = None) -> torch.Tensor:
        """Each is [rows, heads, places, size], and `real` is [rows, places]."""
        by_products = not query.is_cuda and (bool(self.dropout) or _products_are_faster(query))
        allowed = None if real is None or self.causal else real[:, None, None]
        if self.reach is not None or (self.causal and by_products):
            allowed = self._within_reach(allowed, query)
        mask = self._with_bias(allowed, query)
        if by_products:
            return self._by_products(query, key, value, mask)
        groups = query.shape[1] // key.shape[1]
        if groups > 1 and query.is_cuda:
            key, value = (each.repeat_interleave(groups, dim=1) for each in (key, value))
        causal = self.causal and mask is None
        shared = query.shape[1] != key.shape[1]
        return functional.scaled_dot_product_attention(
            query, key, value, mask, self.dropout, causal, scale=self.scale, enable_gqa=shared
        )

    def _within_reach(self, allowed: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor:
        places = query.shape[2]
        reach = places if self.reach is None else self.reach
        near = query.new_ones(places, places, dtype=torch.bool).tril_(0 if self.causal else reach).triu_(-reach)
        if allowed is None:
            return near
        itself = torch.eye(places, dtype=torch.bool, device=query.device)  # padding must see something
        return (allowed & near) | itself

    def _with_bias(self, allowed: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor | None:
        if self.bias is None:
            return allowed
        places = query.shape[2]
        bias = self.bias[:, :, :places, :places].to(query.dtype)
        return bias if allowed is None else torch.where(allowed, bias, -torch.inf)

    def _by_products(self, query: Any, key: Any, value: Any, mask: torch.Tensor | None) -> torch.Tensor:
        """The queries of all heads that share a key go through one product. The weights are kept for the way back."""
        rows, heads, places, size = query.shape
        scores = (query.reshape(rows, key.shape[1], -1, size) * self.scale) @ key.mT
        if mask is not None:
            addend = mask if mask.is_floating_point() else torch.where(mask, 0, -torch.inf).to(scores.dtype)
            scores = scores.view(rows, heads, places, places) + addend
        weights = drop(scores.softmax(-1), self.dropout).view(rows, key.shape[1], -1, places)
        result: torch.Tensor = (weights @ value).view(rows, heads, places, -1)
        return result


def _products_are_faster(query: torch.Tensor) -> bool:
    """On a CPU, torch's fused attention has no dropout, and its way back is slow in bf16."""
    return query.requires_grad and query.dtype == torch.bfloat16 and query.shape[2] <= KEPT_ATTENTION_TOKENS


def row_by_row(rule: Rule, pack: Pack, *inputs: torch.Tensor) -> torch.Tensor:
    rows = zip(*(each.split(pack.lengths.tolist()) for each in inputs), strict=True)
    return torch.cat([rule.attend(*(each[None].transpose(1, 2) for each in row)).transpose(1, 2) for row in rows], 1)[0]


def on_a_grid(rule: Rule, pack: Pack, *inputs: torch.Tensor) -> torch.Tensor:
    """Padded for the attention alone."""
    tokens, real, cells = pack.grid
    query, key, value = (each.index_select(0, tokens).unflatten(0, real.shape).transpose(1, 2) for each in inputs)
    return rule.attend(query, key, value, real).transpose(1, 2).flatten(0, 1).index_select(0, cells)


def with_flash(rule: Rule, pack: Pack, *inputs: torch.Tensor) -> torch.Tensor:
    # The operator behind torch's `varlen_attn`, which offers no dropout.
    window = {"window_size_left": rule.reach, "window_size_right": 0 if rule.causal else rule.reach}
    sizes = pack.bounds, pack.bounds, pack.longest, pack.longest
    result: torch.Tensor = torch.ops.aten._flash_attention_forward(
        *inputs, *sizes, rule.dropout, rule.causal, False, scale=rule.scale, **({} if rule.reach is None else window)
    )[0]
    return result


@cache
def _has_flash(device: torch.device) -> bool:
    return bool(torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8)


def _flash_takes(size: int, dropout: float) -> bool:
    """On an A10G, L4 or L40S there is no backward pass for heads from 193 to 224, nor for larger ones with dropout."""
    return size % 8 == 0 and (size <= 192 or (224 < size <= 256 and not dropout))


def _choose_kernel(rule: Rule, pack: Pack, query: torch.Tensor, value: torch.Tensor) -> Any:
    size = value.shape[-1]
    fits = value.dtype != torch.float32 and size == query.shape[-1] and _flash_takes(size, rule.dropout)
    on_gpu = value.is_cuda or is_fake(value)  # a trace counts a GPU's memory
    if rule.bias is None and (is_fake(value) or (value.is_cuda and fits and _has_flash(value.device))):
        return with_flash
    # A GPU waits between small calls, and the only other way for a bias is to pad the whole network.
    most_padding = 8 if on_gpu and rule.bias is not None else 2
    even = len(pack.lengths) * pack.longest <= most_padding * pack.tokens
    return on_a_grid if even and len(pack.lengths) > 1 and (on_gpu or pack.longest <= _SHORT_ROW) else row_by_row


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, pack: Pack | None = None, **options: Any
) -> tuple[torch.Tensor, None]:
    """query, key, value: [1, heads, tokens, size]. One mask over all rows would cost the square of their sum."""
    pack = pack or Pack([query.shape[2]], query.device)
    window = options.get("sliding_window")
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    pack.windows.add(window)
    reach = window - 1 if window and window < pack.longest else None
    rule = Rule(causal, reach, options.get("scaling") or query.shape[-1] ** -0.5, options.get("dropout") or 0.0)
    # Under autocast, rotary positions turn the query and the key into fp32.
    inputs = [each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value)]
    return pack.attend(rule, *inputs)[None], None


def use_packed_attention(network: Any) -> None:
    AttentionInterface.register(PACKED, _attention)
    network.set_attn_implementation(PACKED)


def use_stock_attention(network: Any) -> None:
    network.set_attn_implementation(STOCK)
