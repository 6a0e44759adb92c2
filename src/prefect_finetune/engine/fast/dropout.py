"""Dropout for CPUs, where drawing the mask is most of its cost: one 64-bit draw serves four values."""

from typing import Any

import numpy as np
import torch

_LEVELS = 2**16


def drop(values: torch.Tensor, rate: float) -> torch.Tensor:
    """The rate is rounded to a multiple of 1/65,536, and the scale is that of the rounded rate."""
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    if not dropped:
        return values
    # numpy's generator is the faster one. Seeded from torch's, it repeats a mask whenever torch would.
    draws = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4))
    kept = torch.from_numpy(draws.view(np.uint16)[: values.numel()] >= dropped).view(values.shape)
    scale = _LEVELS / (_LEVELS - dropped)
    result: torch.Tensor = _Masked.apply(values, kept, scale)  # type: ignore[no-untyped-call]
    return result


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor, kept: torch.Tensor, scale: float) -> torch.Tensor:
        context.save_for_backward(kept)
        context.scale = scale
        return kept.view(torch.uint8).to(values.dtype).mul_(values).mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (kept,) = context.saved_tensors
        return kept.view(torch.uint8).to(gradient.dtype).mul_(gradient).mul_(context.scale), None, None


class _Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return drop(input, self.p) if self.training else input


def use_fast_dropout(network: Any) -> None:
    for module in network.modules():
        if type(module) is torch.nn.Dropout:
            module.__class__ = _Dropout
