"""MPNet on packed rows. transformers offers no way to replace its attention, which has a bias for each distance."""

from functools import partial
from typing import Any

import torch

from prefect_finetune.engine.fast.attention import PACKED, Pack, Rule


class _PackedEncoder:
    """It stands in for two of the encoder's methods while the network's attention is `PACKED`."""

    def __init__(self, network: Any) -> None:
        self._config = network.config
        self._pack: Pack | None = None
        encoder = network.base_model.encoder
        network.register_forward_pre_hook(self._begin, with_kwargs=True)
        encoder.compute_position_bias = partial(self._position_bias, encoder)
        for layer in encoder.layer:
            layer.attention.attn.forward = partial(self._attend, layer.attention.attn)

    def _begin(self, network: Any, arguments: Any, options: dict[str, Any]) -> None:
        """The network does not pass `pack` on to its layers."""
        self._pack = options["pack"] if self._config._attn_implementation == PACKED else None

    def _position_bias(self, encoder: Any, states: torch.Tensor) -> Any:
        """One for the longest row serves every row, since only distances count."""
        if self._pack:
            states = states[:, : self._pack.longest]
        return type(encoder).compute_position_bias(encoder, states)

    def _attend(self, layer: Any, states: torch.Tensor, mask: Any, bias: torch.Tensor, **options: Any) -> Any:
        if not self._pack:
            return type(layer).forward(layer, states, mask, bias, **options)
        size = layer.attention_head_size
        rule = Rule(False, None, size**-0.5, layer.dropout.p if layer.training else 0.0, bias)
        inputs = [each(states).squeeze(0).unflatten(1, (-1, size)) for each in (layer.q, layer.k, layer.v)]
        return (layer.o(self._pack.attend(rule, *inputs).flatten(1)[None]),)


def use_packed_attention(network: Any) -> None:
    _PackedEncoder(network)
    network.config._attn_implementation = PACKED


def use_stock_attention(network: Any) -> None:
    network.config._attn_implementation = "eager"
