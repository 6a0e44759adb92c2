"""What this machine can give a job, found without loading torch."""

import os
import subprocess
from itertools import takewhile

import psutil

from prefect_finetune.errors import InputError
from prefect_finetune.spec.jobs import Hardware
from prefect_finetune.spec.parameters import Compute


def local_gpus() -> int:
    """NVIDIA GPUs that a process started here could use. The engine checks again with torch."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except FileNotFoundError:
        return 0
    except subprocess.TimeoutExpired:
        raise InputError("gpus: nvidia-smi does not answer. Check the driver, or set gpus=0.") from None
    installed = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return installed

    def exists(entry: str) -> bool:
        return int(entry) < installed if entry.isdigit() else entry.startswith(("GPU-", "MIG-")) and entry in listing

    # CUDA stops reading the list at its first invalid entry.
    return len(list(takewhile(exists, (entry.strip() for entry in visible.split(",")))))


def local_hardware(compute: Compute, emulated: bool) -> Hardware:
    """The ranks for a job whose GPU count is settled. It never gets the CPU in place of a GPU unasked."""
    gpus = compute.gpus or 0
    if gpus and not emulated and gpus > (found := local_gpus()):
        raise InputError(
            f"gpus: the job asks for {gpus} and this machine has {found}. Lower gpus, choose a target that "
            "has them, or rehearse on the CPU with PREFECT_INTEGRATIONS_FINETUNE_EMULATE_GPUS=true."
        )
    return Hardware(
        device="cuda" if gpus and not emulated else "cpu",
        world_size=gpus or compute.processes,
        emulated=bool(gpus) and emulated,
        micro_batch_tokens=compute.micro_batch_tokens,
    )


def threads_per_rank(ranks: int) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Matrix products gain nothing from a core's second thread, but a small virtual machine reports one core.
    cores = min(allowed, max(psutil.cpu_count(logical=False) or allowed, 2))
    return max(1, cores // ranks)
