"""Frozen weights in four bits, as QLoRA has them. bitsandbytes is loaded only where there are any."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.quantizers.auto import AutoHfQuantizer

from prefect_finetune.engine.networks import head_of


def nf4(network: Any, dtype: torch.dtype) -> BitsAndBytesConfig:
    """For all of a network but its head, and a layer whose weight Mamba reads. `dtype` is what they compute in."""
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[*head_of(network), "dt_proj"],
    )


def layers_in(empty: Any) -> set[str]:
    """The names of the layers that transformers would quantise. It changes the network, which needs no weights."""
    from bitsandbytes.nn import modules

    quantizer = AutoHfQuantizer.from_config(nf4(empty, torch.float32), pre_quantized=False)
    quantizer.preprocess_model(empty, device_map={"": "cpu"})
    return {name for name, layer in empty.named_modules() if isinstance(layer, modules.Linear4bit)}


def rounded(weight: torch.Tensor) -> torch.Tensor:
    """What a weight becomes in NF4, in fp32."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(weight.float().contiguous(), quant_type="nf4", compress_statistics=True)
    return dequantize_4bit(packed, state)


def plain_weight(layer: Any) -> torch.Tensor:
    """A layer's weight as ordinary numbers, whether or not its files have it quantised."""
    weight: torch.Tensor = layer.weight
    if weight.is_floating_point() and not hasattr(weight, "quant_state"):
        return weight
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    return torch.as_tensor(dequantize_bnb_weight(layer.weight, getattr(layer, "state", None)))
