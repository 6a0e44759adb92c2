"""Devices, precision and how the ranks work together."""

import os
from datetime import timedelta

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import DistributedDataParallelKwargs, DistributedType

from prefect_finetune.errors import EngineCrash, InputError
from prefect_finetune.spec.jobs import Hardware
from prefect_finetune.spec.parameters import Precision

# Other ranks wait while the first moves a checkpoint to or from the store.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)


def has_bf16(device: str) -> bool:
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def choose_precision(asked: Precision, device: str, bf16: bool) -> Precision:
    if asked == "auto":
        return "bf16" if bf16 else "fp16" if device == "cuda" else "fp32"
    if asked == "fp16" and device == "cpu":
        raise InputError("precision: fp16 needs a GPU. Use bf16, fp32 or auto.")
    if asked == "bf16" and device == "cuda" and not bf16:
        raise InputError("precision: this GPU has no bf16. Use fp16, fp32 or auto.")
    return asked


def _require_gpus(wanted: int) -> None:
    if (found := torch.cuda.device_count()) < wanted:
        cause = "" if torch.version.cuda or torch.version.hip else " (this build of torch is for CPUs only)"
        raise InputError(
            f"gpus: the job asks for {wanted} and torch sees {found} here{cause}. "
            "Lower gpus, or check the driver and the build of torch."
        )


def start(hardware: Hardware, asked: Precision) -> tuple[Accelerator, Precision]:
    """Join the other ranks. accelerate falls back silently, so what it set up is checked."""
    if hardware.device == "cuda":
        _require_gpus(hardware.world_size)
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    precision = choose_precision(asked, hardware.device, has_bf16(hardware.device))
    if hardware.world_size == 1:
        os.environ.pop("LOCAL_RANK", None)  # or a lone process would copy its gradients through DDP
    group = InitProcessGroupKwargs(timeout=_COLLECTIVE_TIMEOUT)
    accelerator = Accelerator(
        cpu=hardware.device == "cpu",
        mixed_precision="no" if precision == "fp32" else precision,
        kwargs_handlers=[group, DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
    )
    distributed = DistributedType.MULTI_CPU if hardware.device == "cpu" else DistributedType.MULTI_GPU
    wanted = (hardware.world_size, hardware.device, distributed if hardware.world_size > 1 else DistributedType.NO)
    active = (accelerator.num_processes, accelerator.device.type, accelerator.distributed_type)
    if active != wanted:
        raise EngineCrash(f"The job asks for {wanted}, but accelerate set up {active}. Unset ACCELERATE_*.")
    return accelerator, precision


def name(accelerator: Accelerator) -> str:
    return "ddp" if accelerator.num_processes > 1 else "single"


def device_name(accelerator: Accelerator) -> str:
    return torch.cuda.get_device_name(accelerator.device) if accelerator.device.type == "cuda" else "CPU process"


def sum_over_ranks(accelerator: Accelerator, values: torch.Tensor) -> torch.Tensor:
    """Every rank must call this, and gets the same tensor, on the CPU."""
    total: torch.Tensor = accelerator.reduce(values.to(accelerator.device), "sum")
    return total.cpu()
