"""Noticing a model that 16 bits do not suit, such as a small Pythia in bf16, whose logits are in the thousands."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from torch.overrides import TorchFunctionMode

from prefect_finetune.engine.fast.products import product, suits_onednn
from prefect_finetune.engine.mapped import shard_dtype
from prefect_finetune.engine.objective import Objective
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import Tokens

_SEQUENCES = 4
_TOKENS = 64
"""Of each. Every run waits for this check, and longer rows show little more."""
_TOLERANCE = 0.08
"""Of the loss, or of 1 if the loss is lower. bf16 moves SmolLM2's by 0.1%, and Pythia 160M's by about 15%."""


class Harm(NamedTuple):
    reason: str
    is_fatal: bool = False
    """Whether the network fails in 16 bits, rather than being less exact."""


class _CastWeights(TorchFunctionMode):
    """Casts each weight as it is used, so that the device needs room for neither the network nor a wider copy."""

    def __init__(self, network: Any, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self._device = device
        self._dtype = dtype
        self._weights = {id(each) for each in (*network.parameters(), *network.buffers()) if each.dtype != torch.uint8}

    def _cast(self, value: Any) -> Any:
        """Every operation comes through here, and torch's `tree_map` took longer than most of them."""
        if type(value) in (list, tuple):
            return type(value)(map(self._cast, value))
        if id(value) not in self._weights:
            return value
        return value.to(self._device, (self._dtype or shard_dtype(value)) if value.is_floating_point() else None)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        arguments = self._cast(arguments)
        options = {name: self._cast(value) for name, value in (options or {}).items()}
        if function is torch.nn.functional.linear and not options and suits_onednn(*arguments[:2]):
            return product(*arguments)
        return function(*arguments, **options)


@contextmanager
def _sending_4bit_weights(network: Any, device: torch.device) -> Iterator[None]:
    """While a 4-bit layer runs, it has a copy of its bytes and their scales on the device."""
    originals = {}

    def send(layer: Any, _: object) -> None:
        originals[layer] = layer.weight
        layer.weight = copy.deepcopy(layer.weight).to(device)

    def restore(layer: Any, *_: object) -> None:
        layer.weight = originals.pop(layer)

    with ExitStack() as hooks:
        for layer in network.modules():
            if any(hasattr(own, "quant_state") and own.device != device for own in layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_pre_hook(send))
                hooks.enter_context(layer.register_forward_hook(restore))
        yield


@torch.no_grad()
def losses_of_first_rows(model: Objective[Any], rows: Tokens, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """In fp32 and in `dtype`. Each takes one pass, since a sharded run's weights are all still in RAM."""
    network = model.network.eval()
    batch = rows.sequences(np.arange(min(_SEQUENCES, len(rows))))[:_SEQUENCES]
    rows = rows.cut(batch, _TOKENS)
    with _sending_4bit_weights(network, device):
        with _CastWeights(network, device, torch.float32):
            exact = model.loss(network, rows, batch, device)
        with _CastWeights(network, device), torch.autocast(device.type, dtype):
            rounded = model.loss(network, rows, batch, device)
    return torch.stack([exact, rounded]) / model.targets(rows, batch) / model.scale**2


def _harm(model: Objective[Any], rows: Tokens, strategy: Strategy) -> Harm | None:
    precision = strategy.layout.precision
    try:
        exact, rounded = losses_of_first_rows(model, rows, strategy.device, strategy.dtype).tolist()
    except RuntimeError as error:
        if "without overflow" not in str(error):
            raise
        # The first DeBERTa masks with fp32's lowest number.
        return Harm(f"{precision} cannot hold a number in this model's code", is_fatal=True)
    if abs(rounded - exact) <= _TOLERANCE * max(exact, 1):  # not if either is NaN
        return None
    return Harm(f"{precision} changes this model's loss on the first rows from {exact:.2f} to {rounded:.2f}")


def harm_of_rounding(model: Objective[Any], rows: Tokens, strategy: Strategy) -> Harm | None:
    """Say how 16 bits change the loss, if they do. Every rank must call this, before a strategy splits the network."""
    harm: Harm | None = None
    if strategy.accelerator.is_main_process:
        harm = _harm(model, rows, strategy)
    (harm,) = broadcast_object_list([harm])
    return harm
