"""When each tensor of a step is made and freed, and from that the step's peak memory."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, count
from math import inf
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass
class _Life:
    size: int
    start: float
    end: float = inf


def _peak(lives: Iterable[_Life]) -> int:
    changes = sorted(change for life in lives for change in ((life.start, life.size), (life.end, -life.size)))
    return max(accumulate(size for _, size in changes))


def _storages(values: Any) -> list[Any]:
    values = values if isinstance(values, list | tuple) else [values]
    return [each.untyped_storage() for each in values if isinstance(each, torch.Tensor)]


class Lifetimes(TorchDispatchMode):
    """Records the tensors that are made under it, apart from casts of `weights`. Times are a count of events."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights = set(map(id, weights))
        self._clock = count()
        self._lives: list[_Life] = []
        self._alive: dict[int, _Life] = {}
        self._layer_start = 0
        self._kept_by_layer: list[tuple[int, list[_Life], list[_Life]]] = []
        """When each layer ended, what it was given, and what else was left of it."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator is torch.ops.prim.device.default:  # two calls in three
            return torch.device("cpu")
        if operator is torch.ops.aten._grouped_mm.default:  # its fake form takes bf16 alone, unlike the real one
            narrow = [each.bfloat16() for each in arguments[:2]]
            result = operator(*narrow, *arguments[2:], **options or {}).to(arguments[0].dtype)
        else:
            result = operator(*arguments, **options or {})
        if operator is not torch.ops.aten._to_copy.default or id(arguments[0]) not in self._weights:
            given = set(map(id, _storages(arguments)))
            for storage in _storages(result):
                key = id(storage)
                if key not in given and key not in self._alive:
                    self._alive[key] = _Life(storage.nbytes(), next(self._clock))
                    self._lives.append(self._alive[key])
                    weakref.finalize(storage, self._end, key)
        return result

    def _end(self, key: int) -> None:
        self._alive.pop(key).end = next(self._clock)

    def enter_layer(self, *_: Any) -> None:
        self._layer_start = next(self._clock)

    def leave_layer(self, layer: Any, inputs: Any, outputs: Any) -> None:
        passed_on = set(map(id, _storages(outputs)))
        kept = [life for key, life in self._alive.items() if life.start > self._layer_start and key not in passed_on]
        given = [self._alive[key] for key in map(id, _storages(inputs[:1])) if key in self._alive]
        self._kept_by_layer.append((next(self._clock), given, kept))

    @property
    def peak(self) -> int:
        return _peak(self._lives)

    @property
    def checkpointed_peak(self) -> int:
        """If each layer kept its input alone, and made the rest again when the backward pass reaches it."""
        lives = list(self._lives)
        last = self._kept_by_layer[-1][0] if self._kept_by_layer else inf
        for left, given, kept in self._kept_by_layer:
            if saved := [life for life in kept if life.end > last]:
                ends = [life.end for life in saved]
                lives += [_Life(-life.size, left, min(ends) - 0.5) for life in saved]
                lives += [_Life(life.size, life.end, max(ends)) for life in given if life.end < max(ends)]
        return _peak(lives)
