"""What this machine can give a job, found without loading torch."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

from prefect_finetune.errors import InputError
from prefect_finetune.launch.cuda import nvidia_smi, require_usable
from prefect_finetune.spec.compute import Compute, Sharding
from prefect_finetune.spec.jobs import Hardware
from prefect_finetune.spec.plans import is_gpu


def gpu_memory_mib(name: str) -> int | None:
    """Return the memory of the largest GPU of this name. The engine asks torch about the ones that it gets."""
    listing = nvidia_smi("--query-gpu=name,memory.total", "--format=csv,noheader,nounits")
    return max(map(int, re.findall(rf"^{re.escape(name)}, (\d+)$", listing, re.MULTILINE)), default=None)


def _linux_file(path: Path | str) -> str:
    """Return a file of /proc or /sys, or nothing on a system that lacks it."""
    with suppress(OSError):
        return Path(path).read_text()
    return ""


def _cgroup_limits(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """Return the memory limits of this process's cgroup and of those above it, in either version of cgroups."""
    limits = []
    for controller, path in re.findall(r"^\d+:(|memory):/(.*)", _linux_file(membership), re.MULTILINE):
        for group in (Path(path), *Path(path).parents):
            with suppress(OSError, ValueError):
                file = root / controller / group / ("memory.limit_in_bytes" if controller else "memory.max")
                limits.append(int(file.read_text()))
    return limits


def ram_mib() -> int:
    """What a process here may use: in a container or a Slurm job, less than the machine has."""
    per_node, per_cpu, per_gpu, cpus, gpus = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU", "CPUS_ON_NODE", "GPUS_ON_NODE")
    )
    sizes = [size // 2**20 for size in (psutil.virtual_memory().total, *_cgroup_limits())]
    return min(filter(None, [*sizes, per_node, per_cpu * cpus, per_gpu * gpus]))


def cpu_has_bf16() -> bool:
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", _linux_file("/proc/cpuinfo")))


def cpu_is_amd_with_avx512() -> bool:
    return {"AuthenticAMD", "avx512f"} <= set(_linux_file("/proc/cpuinfo").split())


def local_gpus() -> list[str]:
    """The names of the NVIDIA GPUs that a process started here could use. The engine checks again with torch."""
    return list(visible_gpus().values())


def usable_gpus() -> list[str]:
    """Return the names of this machine's GPUs, or raise if torch could not use them."""
    gpus = local_gpus()
    require_usable(gpus)
    return gpus


def visible_gpus() -> dict[str, str]:
    """Their names, by what CUDA_VISIBLE_DEVICES would call them."""
    listing = nvidia_smi("-L")
    # Each GPU's line, with those of its MIG devices below it.
    installed = re.findall(r"^GPU \d+: (.*) \((UUID: .*(?:\n .*)*)", listing, re.MULTILINE)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return {str(index): name for index, (name, _) in enumerate(installed)}

    def name_of(entry: str) -> str:
        for index, (name, uuids) in enumerate(installed):
            if entry == str(index) or (entry.startswith(("GPU-", "MIG-")) and entry in uuids):
                return str(name)
        return ""

    # CUDA stops reading the list at its first invalid entry.
    return {entry: name_of(entry) for entry in takewhile(name_of, map(str.strip, visible.split(",")))}


def asked_hardware(compute: Compute, emulated: bool, sharding: Sharding | None = None) -> Hardware:
    """The ranks for a job whose GPU count is settled."""
    return Hardware(
        device="cuda" if compute.gpus and not emulated else "cpu",
        world_size=compute.ranks,
        nodes=compute.nodes,
        gpu_type=compute.gpu_type,
        emulated=bool(compute.gpus) and emulated,
        micro_batch_tokens=compute.micro_batch_tokens,
        sharding=sharding or Sharding(),
    )


def on_this_node(hardware: Hardware) -> Hardware:
    """Check that this machine has its part. A job never gets the CPU in place of a GPU unasked."""
    if hardware.device == "cuda":
        gpus = hardware.ranks_per_node
        found = local_gpus()
        if gpus > len(found):
            raise InputError(
                f"gpus: the job asks for {gpus} and this machine has {len(found)}. Lower gpus, choose a target that "
                "has them, or rehearse on the CPU with PREFECT_INTEGRATIONS_FINETUNE_EMULATE_GPUS=true."
            )
        if hardware.gpu_type and not all(is_gpu(hardware.gpu_type, name) for name in found[:gpus]):
            raise InputError(
                f"gpu_type: the job asks for {hardware.gpu_type} and this machine has {', '.join(found[:gpus])}. "
                "Leave gpu_type out, or choose another target."
            )
        require_usable(found[:gpus])
    return hardware.model_copy(update={"ram_mib": ram_mib()})


def local_hardware(compute: Compute, emulated: bool) -> Hardware:
    return on_this_node(asked_hardware(compute, emulated))


def memory_kills() -> int:
    """How many processes Linux has killed for lack of memory since it started."""
    return sum(map(int, re.findall(r"^oom_kill (\d+)", _linux_file("/proc/vmstat"), re.MULTILINE)))


Place = tuple[int, int]
"""A socket, and a core on it."""


def topology() -> dict[int, Place]:
    """The processors that this process may use. Empty where the system does not say."""
    places = {}
    for cpu in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ():
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        places[cpu] = (0, cpu)
        with suppress(OSError, ValueError):
            places[cpu] = int((folder / "physical_package_id").read_text()), int((folder / "core_id").read_text())
    return places


def share_cores(places: dict[int, Place], ranks: int) -> tuple[list[list[int]], int]:
    """Each rank's processors, or none if there are too few to bind; and the threads that a rank should run."""
    siblings = defaultdict(list)
    for cpu, place in sorted(places.items()):
        siblings[place].append(cpu)
    cores = [siblings[place] for place in sorted(siblings)]
    # Matrix products gain nothing from a core's second thread, but a small virtual machine reports one core.
    if len(cores) < max(ranks, 2):
        cores = [[cpu] for core in cores for cpu in core]
    each = len(cores) // ranks
    if not each:
        return [], 1 if places else max(1, (psutil.cpu_count(logical=False) or 1) // ranks)
    starts = (rank * len(cores) // ranks for rank in range(ranks))
    return [[cpu for core in cores[start : start + each] for cpu in core] for start in starts], each
