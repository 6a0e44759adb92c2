"""What a job asks of a partition's nodes: the type of GPU, in the site's own words, and a share of the CPUs."""

import re
from collections import Counter
from dataclasses import dataclass

from prefect_finetune.errors import TargetError
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.plans import is_gpu

_MIG_SLICE = re.compile(r"\d+g\.\d+gb")


@dataclass(frozen=True)
class Node:
    name: str
    state: str
    cpus: int
    """That a job may have."""
    gpus: dict[str, int]
    """By type. Where the site names none, the type is empty."""


def parse_gpus(resources: str) -> dict[str, int]:
    """Read generic resources such as `gpu:a100:4(S:0-1),shard:8`."""
    counts = Counter[str]()
    for gpu_type, count in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=[(,]|$)", resources):
        counts[gpu_type] += int(count)
    return dict(counts)


def usable_cpus(description: str, most: str) -> int:
    """From `scontrol show node` and the partition's MaxCPUsPerNode. Specialised cores are kept for the system."""
    node = Counter({name: int(value) for name, value in re.findall(r"\b(\w+)=(\d+)\b", description)})
    cpus = node["CPUEfctv"] or node["CPUTot"] - node["CoreSpecCount"] * node["ThreadsPerCore"]
    return min(cpus, int(most)) if most.isdigit() else cpus


def _squeezed(name: str) -> str:
    return re.sub(r"[^a-z0-9]|nvidia|tesla|geforce", "", name.lower())


def gpu_type_for(compute: Compute, nodes: list[Node]) -> str | None:
    """Return the site's name for the GPUs that are asked for, or None if any will do or the site names none."""
    known = sorted({gpu_type for node in nodes for gpu_type in node.gpus if gpu_type})
    wanted = compute.gpu_type
    if not wanted or not known:
        return None
    matches = [gpu_type for gpu_type in known if _squeezed(gpu_type) == _squeezed(wanted)]
    matches += [gpu_type for gpu_type in known if is_gpu(wanted, gpu_type) and not _MIG_SLICE.search(gpu_type)]
    for gpu_type in matches:
        if sum(node.gpus.get(gpu_type, 0) >= (compute.gpus or 0) for node in nodes) >= compute.nodes:
            return gpu_type
    if matches:
        return matches[0]  # Slurm says why it is too few
    raise TargetError(f'gpu_type: this partition has no "{wanted}". Slurm calls its GPUs: {", ".join(known)}.')


def _share_of_cpus(compute: Compute, gpu_type: str | None, nodes: list[Node]) -> int:
    """The share of a node's CPUs that the job has of its GPUs, or all: the most that half of the fitting nodes give."""
    gpus = compute.gpus or 0
    shares = []
    for node in nodes:
        installed = sum(node.gpus.values())
        if (node.gpus.get(gpu_type, 0) if gpu_type else installed) >= gpus:
            shares.append(max(1, node.cpus * gpus // installed) if gpus else node.cpus)
    largest = sorted(shares, reverse=True)[: max(compute.nodes, (len(shares) + 1) // 2)]
    return min(largest, default=0)


def resource_flags(compute: Compute, nodes: list[Node], cpus_per_process: int | None = None) -> list[str]:
    """Left to itself, Slurm would give a job one CPU."""
    flags = [f"--nodes={compute.nodes}", "--ntasks-per-node=1"]
    gpu_type = gpu_type_for(compute, nodes)
    if gpus := compute.gpus:
        flags.append(f"--gres=gpu:{gpu_type}:{gpus}" if gpu_type else f"--gres=gpu:{gpus}")
    cpus = (cpus_per_process or 0) * (gpus or compute.processes) or _share_of_cpus(compute, gpu_type, nodes)
    return [*flags, f"--cpus-per-task={cpus}"] if cpus else flags
