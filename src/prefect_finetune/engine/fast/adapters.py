"""LoRA's sum as part of the frozen layer's product, so that it is rounded once.

peft rounds the frozen layer's output to 16 bits and then adds the adapter's. Whatever of that is less than half a
rounding step is lost, and early in training that is most of what the adapter has learned.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from transformers.pytorch_utils import Conv1D

from prefect_finetune.engine.fast.products import linear, product, suits_onednn


def _matrix(layer: Any) -> torch.Tensor:
    """[inputs, outputs]. It is asked for again on the way back, since a sharded or 4-bit one is not kept whole."""
    weight: torch.Tensor = layer.weight
    if state := getattr(weight, "quant_state", None) or getattr(layer, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight.data.view(torch.uint8).view(-1, 1), state)
    return weight if isinstance(layer, Conv1D) else weight.T


class _AddProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, addend: torch.Tensor, rows: torch.Tensor, layer: Any) -> torch.Tensor:
        context.layer = layer
        rows = rows.to(addend.dtype)
        matrix = _matrix(layer).to(addend.dtype)
        if suits_onednn(rows, matrix):
            result: torch.Tensor = product(rows, matrix.T).add_(addend)
        else:
            result = torch.addmm(addend, rows, matrix)
        return result if layer.bias is None else result.add_(layer.bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        if not context.needs_input_grad[1]:
            return gradient, None, None
        return gradient, linear(gradient, _matrix(context.layer).to(gradient.dtype)), None


def frozen_forward(layer: Any, rows: torch.Tensor, addend: torch.Tensor | None = None) -> Any:
    if addend is not None:
        return _AddProduct.apply(addend, rows, layer)  # type: ignore[no-untyped-call]
    if getattr(layer, "quant_state", None) and not hasattr(layer.weight, "quant_state"):  # 4 bits, under FSDP
        nothing = rows.new_zeros(rows.shape[:-1].numel(), layer.out_features)
        return frozen_forward(layer, rows.flatten(0, -2), nothing).unflatten(0, rows.shape[:-1])
    return type(layer).forward(layer, rows)


def _adapted_forward(layer: Any, x: torch.Tensor) -> Any:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, x)
    (name,) = layer.active_adapters
    rows = x.flatten(0, -2)
    # Each part is called as a module, which is when ZeRO-3 gathers its weight.
    addend = layer.lora_B[name](layer.lora_A[name](layer.lora_dropout[name](rows)) * layer.scaling[name])
    return layer.base_layer(rows, addend).unflatten(0, x.shape[:-1])


def fuse_adapters(network: Any) -> None:
    for layer in (each for each in network.modules() if isinstance(each, LoraLayer) and not each.lora_variant):
        frozen = layer.base_layer
        if type(frozen) in (torch.nn.Linear, Conv1D) or type(frozen).__name__ == "Linear4bit":
            layer.forward, frozen.forward = partial(_adapted_forward, layer), partial(frozen_forward, frozen)
