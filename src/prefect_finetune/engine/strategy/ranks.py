"""Devices, moving small tensors to and from them without a wait, and joining the other ranks."""

import ctypes
import os
import platform
import re
import resource
import sys
from dataclasses import replace
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, gather_object
from numpy.typing import NDArray

from prefect_finetune.errors import EngineCrash, InputError
from prefect_finetune.launch.cuda import OTHER_BUILD
from prefect_finetune.planning.memory import Machine
from prefect_finetune.spec.jobs import Hardware

# Ranks wait for each other while a model or a checkpoint moves to or from the store.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


def has_bf16(device: str) -> bool:
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if sys.platform == "darwin":  # whose fast products, those of Accelerate, are in fp32 alone
        return False
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _require_gpus(wanted: int) -> None:
    found = torch.cuda.device_count()
    if found < wanted:
        cause = (
            f" (it is built for CUDA {torch.version.cuda})"
            if torch.version.cuda
            else " (this build of torch is for CPUs only)"
        )
        raise InputError(
            f"gpus: the job asks for {wanted} and torch sees {found} here{cause}. "
            "Lower gpus, or check the driver and the build of torch."
        )


def _require_kernels() -> None:
    built = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()]
    major, minor = torch.cuda.get_device_capability()
    if built and 10 * major + minor < min(built):
        raise InputError(
            f"gpus: this build of torch has no code for the {torch.cuda.get_device_name()}. "
            f"Choose a newer GPU, or {OTHER_BUILD}."
        )


def claim_machine(hardware: Hardware) -> Machine:
    """Take this rank's device, and say what there is to work with."""
    gpu_mib = None
    if on_gpus := hardware.device == "cuda":
        _require_gpus(hardware.ranks_per_node)
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        _require_kernels()
        # From the H100 on, torch prefers cuDNN's attention, which builds a plan for each new length of row.
        torch.backends.cuda.enable_cudnn_sdp(False)
        gpu_mib = torch.cuda.get_device_properties().total_memory // 2**20
    else:
        keep_freed_memory()
    deepspeed = find_spec("deepspeed") is not None
    bf16 = has_bf16(hardware.device)
    return Machine(
        hardware.world_size, on_gpus, bf16, gpu_mib, hardware.ram_mib, deepspeed, hardware.nodes, hardware.emulated
    )


def least_machine(own: Machine) -> Machine:
    """What all ranks have, so that each comes to the same layout. Every rank must call this."""
    machines = gather_object([own])
    return replace(
        own,
        gpu_mib=min(each.gpu_mib or 0 for each in machines) or None,
        ram_mib=min(each.ram_mib or 0 for each in machines) or None,
        bf16=all(each.bf16 for each in machines),
        deepspeed=all(each.deepspeed for each in machines),
    )


def describe_cores() -> str:
    """Every rank must call this."""
    own = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return "; ".join(gather_object([f"{torch.get_num_threads()} on {','.join(map(str, own)) or 'any'}"]))


def join(hardware: Hardware, precision: str = "fp32") -> Accelerator:
    """Join the other ranks. accelerate falls back silently, so what it set up is checked."""
    if hardware.world_size == 1:
        os.environ.pop("LOCAL_RANK", None)  # or a lone process would copy its gradients through DDP
    accelerator = Accelerator(
        cpu=hardware.device == "cpu",
        mixed_precision="no" if precision == "fp32" else precision,
        kwargs_handlers=[InitProcessGroupKwargs(timeout=COLLECTIVE_TIMEOUT)],
    )
    distributed = DistributedType.MULTI_CPU if hardware.device == "cpu" else DistributedType.MULTI_GPU
    wanted = (hardware.world_size, hardware.device, distributed if hardware.world_size > 1 else DistributedType.NO)
    active = (accelerator.num_processes, accelerator.device.type, accelerator.distributed_type)
    if active != wanted:
        raise EngineCrash(f"The job asks for {wanted}, but accelerate set up {active}. Unset ACCELERATE_*.")
    return accelerator


def rejoin_in_fp32(hardware: Hardware) -> Accelerator:
    """accelerate keeps one precision for a process. The group of ranks outlasts this."""
    AcceleratorState._reset_state()
    return join(hardware)


def leave() -> None:
    """End a job on every rank. NCCL only enqueues a collective, so a rank that just exited would hang the others."""
    if torch.distributed.is_initialized():
        on_gpus = torch.distributed.get_backend() == "nccl"
        torch.distributed.barrier(device_ids=[torch.cuda.current_device()] if on_gpus else None)
        torch.distributed.destroy_process_group()  # which waits until this rank's last message has gone out


def init_single_process_group(backend: str) -> None:
    """Give a lone process a group of its own, for what cannot do without one."""
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU process"


def sum_over_ranks(accelerator: Accelerator, values: torch.Tensor) -> torch.Tensor:
    """Every rank must call this, and gets the same tensor, on the CPU."""
    total: torch.Tensor = accelerator.reduce(values.to(accelerator.device), "sum")
    return total.cpu()


def peak_memory_mib(accelerator: Accelerator) -> int:
    """Return the peak of the GPU, or else the process, that has used most. Every rank must call this."""
    if accelerator.device.type == "cuda":
        peak = torch.cuda.max_memory_reserved()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return int(max(gather_object([peak]))) // 2**20


_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def keep_freed_memory(largest: int = 2**28) -> None:
    """Keep freed blocks of up to this many bytes for the next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_MMAP_THRESHOLD, largest):
            mallopt(_MMAP_THRESHOLD, 2**25)  # the most that older versions take
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def send(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy to the device from pinned memory, so that the host prepares the next batch while the GPU works."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Readout:
    """A few numbers on their way to the host."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def wait(self) -> list[float]:
        if self._arrived:
            self._arrived.synchronize()
        return self._values.tolist()
