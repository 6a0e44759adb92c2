"""LoRA's sum as part of its second product. peft scales, adds and casts in passes of their own."""

from typing import Any

import torch
from peft.tuners import lora
from torch.nn import functional


class _Linear(lora.Linear):  # type: ignore[misc]
    def forward(self, x: torch.Tensor) -> Any:
        if self.disable_adapters or self.merged:
            return super().forward(x)
        (name,), rows = self.active_adapters, x.flatten(0, -2)
        result = self.base_layer(rows)
        low = functional.linear(self.lora_dropout[name](rows), self.lora_A[name].weight)
        result.addmm_(low, self.lora_B[name].weight.to(low.dtype).T, alpha=self.scaling[name])
        return result.unflatten(0, x.shape[:-1])


def fuse_adapters(network: Any) -> None:
    """Not for a sharded network, whose weights are gathered when their own module is called."""
    for module in network.modules():
        if type(module) is lora.Linear and type(module.base_layer) is torch.nn.Linear and not module.lora_variant:
            module.__class__ = _Linear
