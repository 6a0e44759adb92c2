"""What holds for any transformers network: how it may be loaded, and where its parts are."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

_READ_PADDING = {"canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "yoso"}
_READ_PADDING |= {"cpmant", "recurrent_gemma", "rwkv", "xlstm"}  # that before a prompt


@dataclass(frozen=True)
class Loading:
    dtype: torch.dtype = torch.float32
    device: torch.device | None = None
    """Where the weights may go as they are read, so that they need no room in RAM."""
    empty: bool = False
    """Read no weights. Their memory is reserved and never touched, so it is not used."""
    quantized: bool = False
    mapped: bool = False
    """Leave the weights in their files if those allow it. That goes before `empty`."""
    frozen: bool = False
    """Whether it may get an adapter."""


def weight_names(network: Any) -> list[str]:
    """A weight that several modules share has one name."""
    return [name for name, _ in network.named_parameters()]


def untie(empty: Any, names: list[str]) -> None:
    """Give a network that was built from its configuration a weight of its own for each of a loaded one's names.

    transformers does not tie weights that differ in the files, as Flan-T5's embeddings and its head do.
    """
    for name in set(names) - set(weight_names(empty)):
        if name not in empty.all_tied_weights_keys:
            continue
        place, _, part = name.rpartition(".")
        shared = empty.get_parameter(name)
        setattr(empty.get_submodule(place), part, torch.nn.Parameter(torch.empty_like(shared), shared.requires_grad))
        del empty.all_tied_weights_keys[name]


def reads_padding(network: Any) -> bool:
    """Whether padding changes its outputs despite the mask. Of T5Gemma's networks, those that write are sound."""
    family = network.config.model_type
    return family in _READ_PADDING or (family == "t5gemma" and not hasattr(network, "generate"))


def fewest_tokens(config: Any) -> int:
    """CANINE and Funnel pool their tokens, and fail on a narrower batch."""
    if config.model_type == "canine":
        return int(config.downsampling_rate)
    return int(2 ** (len(config.block_sizes) - 1) + 1) if config.model_type == "funnel" else 1


def has_separate_experts(network: Any) -> bool:
    """Whether each expert is a module, which a rank's tokens may never reach. Most mixtures stack theirs."""
    groups = (module for name, module in network.named_modules() if name.endswith("experts"))
    return any(isinstance(each, torch.nn.ModuleList | torch.nn.ModuleDict) for each in groups)


def layers_of(module: Any) -> list[Any]:
    """The repeated blocks. Funnel has them in lists within a list."""
    if isinstance(module, torch.nn.ModuleList) and not any(isinstance(each, torch.nn.ModuleList) for each in module):
        return list(module)
    return [layer for child in module.children() for layer in layers_of(child)]


def _body_name(network: Any) -> str:
    """Llama 4's `base_model_prefix` names no module, so the children are asked too. T5 is its own body."""
    models = [name for name, child in network.named_children() if isinstance(child, PreTrainedModel)]
    if network.base_model is not network:
        return str(network.base_model_prefix)
    return models[0] if len(models) == 1 else ""


def head_of(network: Any) -> list[str]:
    """The names of the modules that belong to the task. A base model's files may lack its pooler too."""
    prefix = _body_name(network)
    body = network.get_submodule(prefix)
    outside = {name: child for name, child in network.named_children() if child is not body}
    modules = {name: child for name, child in outside.items() if prefix or name in ("lm_head", "pooler")}
    modules |= {f"{prefix}.{name}": child for name, child in body.named_children() if prefix and name == "pooler"}
    return [name for name, module in modules.items() if any(True for _ in module.parameters())]


def towers_of(network: Any) -> list[str]:
    """The names of the modules that only images or sound pass through."""
    prefix = _body_name(network)
    body = network.get_submodule(prefix)
    text = type(network.config.get_text_config())
    others = {name: child for name, child in body.named_children() if type(getattr(child, "config", None)) is not text}
    is_multimodal = type(network.config) is not text and len(others) < len(list(body.children()))
    return [f"{prefix}.{name}" for name in others] if is_multimodal else []


def is_within(name: str, modules: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def linear_layers(network: Any) -> dict[str, tuple[int, int]]:
    """Return the linear layers that text passes before the head, with their numbers of inputs and outputs."""
    outside = head_of(network) + towers_of(network)
    return {
        name: (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
        for name, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and not is_within(name, outside)
    }


def layer_configs(config: Any) -> list[Any]:
    """One for each layer of the text model. Gemma 4's layers differ in their heads."""
    text = config.get_text_config()
    if getattr(text, "is_heterogeneous", False):
        return list(text.per_layer_config)
    return [text] * getattr(text, "num_hidden_layers", 1)


def cached_values(config: Any) -> int:
    """Keys and values for each token, over all layers."""
    total = 0
    for layer in layer_configs(config):
        heads = getattr(layer, "num_attention_heads", 0)
        size = getattr(layer, "head_dim", None) or getattr(layer, "hidden_size", 0) // max(heads, 1)
        total += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * size
    return total
