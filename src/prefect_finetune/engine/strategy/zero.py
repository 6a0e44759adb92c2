"""DeepSpeed: ZeRO-2 splits gradients and the optimizer between ranks, and ZeRO-3 the weights too."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import deepspeed
import torch
from deepspeed import utils

from prefect_finetune.engine.mapped import own_part, shard_dtype
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.strategy.ranks import COLLECTIVE_TIMEOUT, init_single_process_group
from prefect_finetune.engine.strategy.replicated import MOMENTS, WEIGHT, Shard, Strategy
from prefect_finetune.planning.memory import ZERO_BUCKET


class _Split(deepspeed.zero.Init):  # type: ignore[misc]
    """Splits a network one weight at a time. The first rank sends only those that are not mapped from the files."""

    def _convert_to_zero_parameters(self, parameters: Iterable[Any], apply_init_dtype: bool = False) -> None:
        for parameter in parameters:
            if shard_dtype(parameter) and not hasattr(parameter, "ds_id"):
                self._read_own_part(parameter)
                self._convert_to_deepspeed_param(parameter)
                parameter.partition()
            else:
                super()._convert_to_zero_parameters([parameter], apply_init_dtype)

    def _read_own_part(self, parameter: torch.Tensor) -> None:
        """The other values stay unset, since `partition` drops them."""
        stored = parameter.data.view(-1)
        own = own_part(len(stored), torch.distributed.get_rank(), torch.distributed.get_world_size())
        parameter.data = torch.empty(parameter.shape, dtype=self.dtype, device=self.local_device)
        parameter.data.view(-1)[own].copy_(stored[own])


class Zero(Strategy):
    sharded = True

    @property
    def _stage(self) -> int:
        return 3 if self.layout.splits_weights else 2

    def loading(self, frozen: bool, quantized: bool) -> Loading:
        # DeepSpeed makes its fp32 weights from those that it computes with.
        return replace(super().loading(frozen, quantized), dtype=self.dtype, mapped=self._stage == 3)

    def _settings(self, network: Any) -> dict[str, Any]:
        bucket = min(
            ZERO_BUCKET, sum(getattr(p, "ds_numel", p.numel()) for p in network.parameters() if p.requires_grad)
        )
        zero: dict[str, Any] = {"stage": self._stage, "reduce_bucket_size": bucket}
        if self._stage == 3:
            sizes = ("sub_group_size", "stage3_prefetch_bucket_size", "stage3_max_live_parameters")
            zero |= dict.fromkeys(sizes, ZERO_BUCKET) | {"stage3_max_reuse_distance": 0}
        else:
            zero["allgather_bucket_size"] = ZERO_BUCKET
        if self.layout.offload != "none":
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": self.device.type == "cuda"}
        return {
            # The loop decides when a step ends, so these two are only there to be valid.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self._recipe.max_grad_norm,  # left out, it is 1
            "bf16": {"enabled": self.dtype == torch.bfloat16, "check_grad_overflow": True},
            "fp16": {"enabled": self.dtype == torch.float16, "hysteresis": 1},
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
        }

    def place(self, network: Any) -> None:
        # With torch's own fused AdamW no operator of DeepSpeed's is needed, and so no compiler.
        deepspeed.ops.__compatible_ops__ = defaultdict(bool)
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        os.environ.setdefault("LOCAL_RANK", "0")
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if not torch.distributed.is_initialized():
            init_single_process_group(backend)
        deepspeed.init_distributed(backend, auto_mpi_discovery=False)
        if utils.groups._WORLD_GROUP is None:  # DeepSpeed would make it with torch's timeout, which a save can outlast
            utils.groups._WORLD_GROUP = torch.distributed.new_group(timeout=COLLECTIVE_TIMEOUT)
        for parameter in network.parameters():
            if not shard_dtype(parameter):
                parameter.data = parameter.data.to(self.dtype)
        self._align(network)
        if self._stage == 3:
            _Split(module=network, config_dict_or_path=self._settings(network), dtype=self.dtype)
        self.network = self.module = network

    def _wrap(self) -> None:
        self._plain_optimizer = self._new_optimizer()
        buffers = {name: b.clone() for name, b in self.network.named_buffers()}
        self.module, self._optimizer, _, _ = deepspeed.initialize(
            model=self.network, optimizer=self._plain_optimizer, config=self._settings(self.network)
        )
        for name, buffer in self.network.named_buffers():  # rotary frequencies do not survive a cast to 16 bits
            buffer.data = buffers[name]
        self._start_moments()
        active = (self.module.zero_optimization_stage(), self.module.world_size, self.module.zero_cpu_offload())
        self._require_active(active == (self._stage, self.accelerator.num_processes, self.layout.offload != "none"))

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        self.module.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def backward(self, loss: torch.Tensor) -> None:
        self.module.backward(loss * self.accelerator.num_processes)

    def update(self, lr: float, loss: torch.Tensor) -> torch.Tensor:
        self._set_lr(lr)
        self.module.step()  # it clips, and skips a step whose gradient is not finite
        return loss.new_tensor(math.inf if self._optimizer.overflow else float(self.module.get_global_grad_norm()))

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, utils.safe_get_full_fp32_param(parameter)) for name, parameter in self.parameters.items())

    def mean_gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, utils.safe_get_full_optimizer_state(each, "exp_avg")) for name, each in self.parameters.items())

    def _start_moments(self) -> None:
        """AdamW would make them in its first step. ZeRO-2 then finds those of the first group only."""
        zero = self._optimizer
        for flat in zero.fp32_partitioned_groups_flat if self._stage == 3 else zero.single_partition_of_fp32_groups:
            moments = {part: torch.zeros_like(flat) for part in MOMENTS}
            self._plain_optimizer.state[flat] = {"step": torch.zeros((), device=flat.device), **moments}
        if self._stage == 2:
            zero._lazy_init_hp_params_optimizer_state()

    def _fragment(self, parameter: Any, moment: str | None) -> tuple[int, torch.Tensor]:
        """Return where this rank's fp32 values of a weight or a moment start, and a view of them."""
        if self._stage == 3:
            values, _ = self._optimizer._get_fp32_opt_state_partition(parameter, False, moment)
            start = len(values) * self.accelerator.process_index
            return start, values[: max(0, parameter.ds_numel - start)]  # the rest is padding
        if mapping := parameter._hp_mapping:
            return mapping.lp_fragment_address.start, mapping.get_hp_fragment(moment)
        return 0, torch.empty(0)

    def shards(self) -> Iterator[Shard]:
        step = next(iter(self._plain_optimizer.state.values()))["step"]
        for name, parameter in self.parameters.items():
            yield Shard(name, "step", 0, step.view(-1))
            for part in (WEIGHT, *MOMENTS):
                start, values = self._fragment(parameter, part or None)
                yield Shard(name, part, start, values.detach())

    @contextmanager
    def restoring(self, stepped: set[str]) -> Iterator[None]:
        self.module.empty_partition_cache()
        yield
        first, *others = self._plain_optimizer.state.values()
        for state in others:
            state["step"].copy_(first["step"])
        # The weights that it computes with are a copy of those in fp32.
        if self._stage == 2:
            self._optimizer.update_lp_params()
            return
        for parameter in self.parameters.values():
            values = self._fragment(parameter, None)[1]
            parameter.ds_tensor.data[: len(values)].copy_(values.detach())

    def loss_scale(self) -> dict[str, Any] | None:
        return {"scale": self._optimizer.loss_scaler.cur_scale} if self.dtype == torch.float16 else None

    def restore_loss_scale(self, saved: dict[str, Any]) -> None:
        if self.dtype == torch.float16:
            self._optimizer.loss_scaler.cur_scale = saved["scale"]
