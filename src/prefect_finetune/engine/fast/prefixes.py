"""A start that rows share, such as a system prompt, is computed once. Attention still sees every row whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast.attention import Pack, Rule
from prefect_finetune.engine.strategy.ranks import send

_LEAST_SHARED = 0.05
"""Below this share of the tokens, gathering them for the attention costs more than sharing saves."""


class Gathered(Pack):
    def __init__(self, lengths: Sequence[int], device: torch.device, sources: Indices) -> None:
        """`sources` is from `numbered`."""
        super().__init__(lengths, device)
        self.computed = np.unique(sources, return_index=True)[1]
        self._computed, self._sources = send(self.computed, device), send(sources, device)

    def locate(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._sources[tokens]

    def attend(self, rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        whole = (each.index_select(0, self._sources) for each in (query, key, value))
        return super().attend(rule, *whole).index_select(0, self._computed)


def numbered(rows: Sequence[NDArray[Any]]) -> Indices:
    """Number the tokens in order, giving one number to those that a causal model cannot tell apart."""
    numbers: dict[tuple[int, int], int] = {}
    found = []
    for row in rows:
        number = -1
        for token in row.tolist():
            number = numbers.setdefault((number, token), len(numbers))
            found.append(number)
    return np.array(found, dtype=np.int64)


def pack_sharing_prefixes(rows: Sequence[NDArray[Any]], device: torch.device) -> Pack:
    lengths = list(map(len, rows))
    sources = numbered(rows)
    if sources.max() >= (1 - _LEAST_SHARED) * len(sources):
        return Pack(lengths, device)
    return Gathered(lengths, device, sources)
