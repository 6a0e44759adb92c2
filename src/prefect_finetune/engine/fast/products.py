"""Matrix products in fp32 through oneDNN. torch sends them to MKL, which uses AVX-512 on Intel's processors only."""

from functools import cache, partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from prefect_finetune.launch.hardware import cpu_is_amd_with_avx512

_FEWEST_WEIGHTS = 2**16
_FEWEST_ROWS = 32
"""Below these, oneDNN's preparation for each new shape costs more than it saves."""


@cache
def _mkl_is_slow() -> bool:
    return torch.backends.mkl.is_available() and cpu_is_amd_with_avx512()


def suits_onednn(rows: torch.Tensor, matrix: torch.Tensor) -> bool:
    large = rows.shape[:-1].numel() >= _FEWEST_ROWS and matrix.numel() >= _FEWEST_WEIGHTS
    in_fp32 = rows.dtype == matrix.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return large and in_fp32 and rows.is_cpu and _mkl_is_slow() and not is_fake(rows)


def product(rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """`rows @ matrix.T + bias`, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), matrix, bias, "none", [], "")


def linear(rows: torch.Tensor, matrix: torch.Tensor) -> Any:
    """`rows @ matrix.T` by the faster library, with no gradient."""
    return product(rows, matrix) if suits_onednn(rows, matrix) else rows @ matrix.T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        rows, weight = context.saved_tensors
        to_rows, to_weight, to_bias = context.needs_input_grad
        return (
            product(gradient, weight.T) if to_rows else None,
            product(gradient.T, rows.contiguous().T) if to_weight else None,
            gradient.sum(0) if to_bias else None,
        )


def _forward(layer: torch.nn.Linear, states: torch.Tensor) -> Any:
    if not suits_onednn(states, layer.weight):
        return torch.nn.Linear.forward(layer, states)
    rows = _Linear.apply(states.flatten(0, -2), layer.weight, layer.bias)  # type: ignore[no-untyped-call]
    return rows.unflatten(0, states.shape[:-1])


def use_fast_products(network: Any) -> None:
    if not _mkl_is_slow():
        return
    for layer in network.modules():
        stock = type(layer) is torch.nn.Linear and "forward" not in vars(layer)
        if stock and layer.in_features * layer.out_features >= _FEWEST_WEIGHTS:
            layer.forward = partial(_forward, layer)
