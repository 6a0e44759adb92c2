"""FSDP2: each rank keeps a slice of every weight, and a layer is gathered only while it runs."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from prefect_finetune.engine.networks import layers_of
from prefect_finetune.engine.strategy.replicated import Shard, Strategy


class Fsdp(Strategy):
    sharded = True

    def place(self, network: Any) -> None:
        self._disguise_4bit(network)
        self._align(network)
        mesh = init_device_mesh(self.device.type, (self.accelerator.num_processes,))
        policy = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # A layer at a time, so that no device ever holds the whole.
        for module in [*layers_of(network), network]:
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor):
                    self._share(parameter)
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self._require_active(all(isinstance(parameter, DTensor) for parameter in network.parameters()))
        self.network = self.module = network

    def _disguise_4bit(self, network: Any) -> None:
        """Let each 4-bit weight's bytes pass for a frozen tensor, which FSDP can split. The first rank has them.

        They must stay bytes: on a GPU, FSDP's copy of a floating-point tensor rewrites whatever looks like a NaN.
        """
        own = [
            name.removesuffix(".weight") for name, each in network.named_parameters() if hasattr(each, "quant_state")
        ]
        for name in broadcast_object_list([own])[0]:
            from bitsandbytes.functional import QuantState

            from prefect_finetune.engine.fast.adapters import frozen_forward

            layer = network.get_submodule(name)
            packed = layer.weight.data if own else torch.empty(layer.weight.numel() // 2, dtype=torch.uint8)
            (scales,) = broadcast_object_list([layer.weight.quant_state.as_dict() if own else None])
            layer.weight = torch.nn.Parameter(packed.view(-1), requires_grad=False)
            layer.quant_state = QuantState.from_dict(scales, self.device)
            layer.forward = partial(frozen_forward, layer)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        # Putting the exchange off would leave whole gradients on every rank.
        return nullcontext()

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _local(self, tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
        if not isinstance(tensor, DTensor):
            return super()._local(tensor)
        rows = math.ceil(len(tensor) / self.accelerator.num_processes)
        return self.accelerator.process_index * rows * tensor.shape[1:].numel(), tensor.to_local().view(-1)

    def shards(self) -> Iterator[Shard]:
        self.network.reshard()  # a forward pass leaves whole copies, which writing into a shard would not reach
        return super().shards()
