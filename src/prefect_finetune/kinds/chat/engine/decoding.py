"""Writing on packed rows: prompts are read with no padding, and a row that has ended leaves the batch."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from prefect_finetune.engine.batches import Indices, split_batch
from prefect_finetune.engine.fast.attention import Pack, Rule
from prefect_finetune.engine.fast.prefixes import Gathered, numbered
from prefect_finetune.engine.strategy.ranks import send
from prefect_finetune.kinds.chat.engine.packing import logits_of

Choose = Callable[[torch.Tensor, Indices], torch.Tensor]
"""From the logits of some of the prompts, and which those are, a token for each."""


class _Cache:
    """Keys and values for each layer, as [rows, heads, places, size]. All prompts end at one place."""

    def __init__(self, lengths: Indices, new_tokens: int, device: torch.device) -> None:
        self.filled = int(lengths.max())
        self.real = send(np.arange(self.filled + new_tokens) >= self.filled - lengths[:, None], device)
        self.layers: list[list[torch.Tensor]] = []

    def layer(self, index: int, *like: torch.Tensor) -> list[torch.Tensor]:
        if index == len(self.layers):
            rows, places = self.real.shape
            self.layers.append([each.new_zeros(rows, each.shape[1], places, each.shape[2]) for each in like])
        return self.layers[index]

    def keep(self, rows: torch.Tensor) -> None:
        self.real = self.real[rows]
        for layer in self.layers:
            layer[:] = (each[rows] for each in layer)


class _Prompts(Gathered):
    def __init__(self, cache: _Cache, rows: Indices, prompts: list[Indices], device: torch.device) -> None:
        super().__init__(list(map(len, prompts)), device, numbered(prompts))
        self._cache = cache
        self._calls = count()
        places = cache.filled - self.lengths[self.owners] + self.positions
        self._rows, self._places = send(np.stack([rows[self.owners], places]), device)

    def attend(self, rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        for kept, new in zip(self._cache.layer(next(self._calls), key, value), (key, value), strict=True):
            kept[self._rows, :, self._places] = new[self._sources]
        return super().attend(rule, query, key, value)


class _NextTokens(Pack):
    def __init__(self, cache: _Cache, positions: Indices, device: torch.device) -> None:
        super().__init__([1] * len(positions), device)
        self.positions = positions
        self._cache = cache
        self._calls = count()
        cache.filled += 1
        self._real = cache.real[:, None, None, : cache.filled].contiguous()

    def attend(self, rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        keys, values = (kept[:, :, : self._cache.filled] for kept in self._cache.layer(next(self._calls)))
        keys[:, :, -1] = key
        values[:, :, -1] = value
        sharing = query.unflatten(1, (key.shape[1], -1))  # heads that share a key ask together, so none is copied
        return functional.scaled_dot_product_attention(sharing, keys, values, self._real, scale=rule.scale).flatten(
            1, 2
        )


def _read(
    network: Any, prompts: list[list[int]], new_tokens: int, budget: int, device: torch.device
) -> tuple[_Cache, torch.Tensor]:
    """Return the prompts' keys and values, and the logits of their next tokens. One that repeats is read once."""
    places: dict[tuple[int, ...], int] = {}
    sources = np.array([places.setdefault(tuple(prompt), len(places)) for prompt in prompts])
    distinct = list(map(np.array, places))
    lengths = np.array(list(map(len, distinct)))
    cache = _Cache(lengths, new_tokens, device)
    parts = []
    (batches,) = split_batch(np.arange(len(distinct)), lengths, 1, budget, padded=False)
    for batch in batches:
        rows = [distinct[row] for row in batch]
        pack = _Prompts(cache, batch, rows, device)
        last = pack.locate(send(pack.starts + pack.lengths - 1, device))
        parts.append(logits_of(network, np.concatenate(rows), pack, last))
    if len(distinct) < len(prompts):
        cache.keep(send(sources, device))
    return cache, torch.cat(parts)[send(np.argsort(np.concatenate(batches))[sources], device)]


def write(
    network: Any,
    prompts: list[list[int]],
    new_tokens: int,
    ends: list[int],
    choose: Choose,
    budget: int,
    device: torch.device,
) -> list[list[int]]:
    """What follows each prompt, up to and with its end token. `budget` is the most tokens to read in one pass."""
    lengths = np.array(list(map(len, prompts)))
    rows = np.arange(len(prompts))
    cache, logits = _read(network, prompts, new_tokens, budget, device)
    written: list[list[int]] = [[] for _ in prompts]
    going = np.ones(len(rows), dtype=bool)
    for step in range(new_tokens):
        tokens = choose(logits, rows).cpu().numpy()
        for row, token in zip(rows[going].tolist(), tokens[going].tolist(), strict=True):
            written[row].append(token)
        going &= ~np.isin(tokens, ends)
        if not going.any() or step + 1 == new_tokens:
            break
        if going.mean() <= 0.75:  # leaving copies the cache, so rows leave several at a time
            cache.keep(send(np.flatnonzero(going), device))
            rows = rows[going]
            tokens = tokens[going]
            going = going[going]
        logits = logits_of(network, tokens, _NextTokens(cache, lengths[rows] + step, device), 0)
    return written
