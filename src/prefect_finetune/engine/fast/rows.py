"""Which of a micro-batch's tokens the network computes. Attention still sees every row whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast.attention import Pack, Rule
from prefect_finetune.engine.fast.products import rounded_up
from prefect_finetune.engine.fast.transfer import send

_LEAST_SHARED = 0.05
"""Below this share of the tokens, gathering them for the attention costs more than sharing saves."""


class _Gathered(Pack):
    def __init__(self, lengths: Sequence[int], device: torch.device, computed: Indices, sources: Indices) -> None:
        super().__init__(lengths, device)
        self.computed = computed
        self._computed, self._sources = send(computed, device), send(sources, device)

    def locate(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._sources[tokens]

    def attend(self, rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        whole = (each.index_select(0, self._sources) for each in (query, key, value))
        return super().attend(rule, *whole).index_select(0, self._computed)


def shared_prefixes(rows: Sequence[NDArray[Any]]) -> Indices:
    """Number the tokens in order, giving one number to those that a causal model cannot tell apart."""
    numbers: dict[tuple[int, int], int] = {}
    found = []
    for row in rows:
        number = -1
        found += [number := numbers.setdefault((number, token), len(numbers)) for token in row.tolist()]
    return np.array(found, dtype=np.int64)


def pack_rows(lengths: Sequence[int], device: torch.device, sources: Indices | None = None) -> Pack:
    """Tokens with the same number in `sources` are computed once. Copies of the first token round the count up."""
    tokens = sum(lengths)
    if sources is None or sources.max() >= (1 - _LEAST_SHARED) * tokens:
        sources = np.arange(tokens)
    distinct = np.unique(sources, return_index=True)[1]
    filler = rounded_up(len(distinct), device) - len(distinct)
    if len(distinct) == tokens and not filler:
        return Pack(lengths, device)
    return _Gathered(lengths, device, np.pad(distinct, (0, filler)), sources)
