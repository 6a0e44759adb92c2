"""FSDP2: each rank keeps a slice of every weight, and a layer is gathered only while it runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from prefect_finetune.engine.mapped import own_part, shard_dtype
from prefect_finetune.engine.networks import Loading, has_separate_experts, layers_of
from prefect_finetune.engine.strategy.replicated import Shard, Strategy


class Fsdp(Strategy):
    sharded = True

    @property
    def _shards(self) -> int:
        return int(self.accelerator.num_processes // self.layout.replicas)

    @property
    def replica(self) -> tuple[int, int]:
        return self.accelerator.process_index // self._shards, self.layout.replicas

    def loading(self, frozen: bool, quantized: bool) -> Loading:
        return replace(super().loading(frozen, quantized), mapped=True)

    def _mesh(self) -> DeviceMesh:
        if self.layout.replicas == 1:
            return init_device_mesh(self.device.type, (self._shards,))
        shape = (self.layout.replicas, self._shards)  # torchrun numbers the ranks node by node
        return init_device_mesh(self.device.type, shape, mesh_dim_names=("replicas", "shards"))

    def place(self, network: Any) -> None:
        self._disguise_4bit(network)
        self._align(network)
        mesh = self._mesh()
        policy = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # A layer at a time, so that no device ever holds the whole.
        for module in [*layers_of(network), network]:
            for parameter in module.parameters():
                if isinstance(parameter, DTensor):
                    continue
                if shard_dtype(parameter):
                    self._read_own_rows(parameter)
                else:
                    self._share(parameter)
            fully_shard(module, mesh=mesh, mp_policy=policy)
        network.set_reduce_scatter_unused_params(has_separate_experts(network))  # or ranks would send unlike sizes
        self._require_active(all(isinstance(parameter, DTensor) for parameter in network.parameters()))
        self.network = self.module = network
        # torch cannot put off the exchange of a layer that has never run, as those for images have not.
        layers = [each for each in layers_of(network) if any(value.requires_grad for value in each.parameters())]
        self._learning = [*layers, network]

    def _own_rows(self, tensor: torch.Tensor) -> slice:
        return own_part(len(tensor), self.accelerator.process_index % self._shards, self._shards)

    def _read_own_rows(self, parameter: torch.Tensor) -> None:
        """The other rows stay unset, since `fully_shard` drops them."""
        stored = parameter.data
        rows = self._own_rows(stored)
        parameter.data = torch.empty(stored.shape, dtype=shard_dtype(parameter), device=self.device)
        parameter.data[rows].copy_(stored[rows])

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
        for module in self._learning:
            module.set_requires_gradient_sync(last or not self.layout.reduces_once, recurse=False)
            module.set_requires_all_reduce(last, recurse=False)  # between nodes, which takes no memory to put off
        return nullcontext()

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _local(self, tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
        if not isinstance(tensor, DTensor):
            return super()._local(tensor)
        return self._own_rows(tensor).start * tensor.shape[1:].numel(), tensor.to_local().view(-1)

    def shards(self) -> Iterator[Shard]:
        self.network.reshard()  # a forward pass leaves whole copies, which writing into a shard would not reach
        return super().shards()
