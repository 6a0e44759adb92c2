"""Weights that stay in their files until they are split, so that each rank reads only its own part.

transformers maps safetensors files, and reads nothing of a weight that it need not convert.
"""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from prefect_finetune.engine.networks import is_within


def unconverted_dtype(skeleton: Any, folder: Path) -> torch.dtype | None:
    """Return the type in which the weights load just as they are stored, if there is one."""
    if any(isinstance(each, WeightConverter) for each in get_model_conversion_mapping(skeleton)):
        return None  # such as a mixture's experts, which are stacked
    tensors = (tensor for file in folder.glob("model*.safetensors") for tensor in load_file(file).values())
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else None


def mark(network: Any, without: list[str]) -> None:
    """Mark the matrices that every rank has from the files, with the type that their shards are to have."""
    for name, parameter in network.named_parameters():
        if parameter.ndim > 1 and not is_within(name, without):
            parameter.shard_dtype = parameter.dtype


def shard_dtype(parameter: torch.Tensor) -> torch.dtype | None:
    """None for a weight that is not marked."""
    return getattr(parameter, "shard_dtype", None)


def own_part(length: int, place: int, parts: int) -> slice:
    """FSDP deals out a weight's rows in this way, and ZeRO-3 its values."""
    count = math.ceil(length / parts)
    return slice(place * count, (place + 1) * count)


def fill(empty: Any, loaded: Any) -> None:
    """Give a network the weights of one that was loaded in another type. Those that are marked are not converted."""
    for name, parameter in empty.named_parameters():
        values = loaded.get_parameter(name).data
        parameter.data = values if shard_dtype(parameter) else values.to(parameter.dtype)
    stored = loaded.state_dict()
    for name, buffer in empty.named_buffers():
        if name in stored:
            buffer.copy_(stored[name])
