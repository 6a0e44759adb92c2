"""What holds for any transformers network: how it may be loaded, and where its parts are."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Loading:
    dtype: torch.dtype = torch.float32
    device: torch.device | None = None
    """Where the weights may go as they are read, so that they need no room in RAM."""
    hollow: bool = False
    """Read no weights. Their memory is reserved and never touched, so it is not used."""
    quantized: bool = False


def layers_of(module: Any) -> list[Any]:
    """The repeated blocks."""
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in layers_of(child)]


def head_of(network: Any) -> list[str]:
    """The names of the modules that belong to the task. A base model's files may lack its pooler too."""
    body, prefix = network.base_model, network.base_model_prefix
    modules = {name: child for name, child in network.named_children() if child is not body}
    modules |= {f"{prefix}.{name}": child for name, child in body.named_children() if name == "pooler"}
    return [name for name, module in modules.items() if any(True for _ in module.parameters())]


def is_within(name: str, modules: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def linear_layers(network: Any) -> dict[str, tuple[int, int]]:
    """Those outside the head, with their numbers of inputs and outputs."""
    head = head_of(network)
    return {
        name: (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
        for name, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and not is_within(name, head)
    }


def cached_values(config: Any) -> int:
    """Keys and values, for each token and layer."""
    heads = getattr(config, "num_attention_heads", 0)
    size = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // max(heads, 1)
    return int(2 * (getattr(config, "num_key_value_heads", None) or heads) * size)
