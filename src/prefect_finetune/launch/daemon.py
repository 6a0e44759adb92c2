"""A node on a machine without a scheduler: it claims GPUs that no other job has, and outlives its connection."""

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path

from prefect_finetune.errors import InputError
from prefect_finetune.launch.hardware import visible_gpus
from prefect_finetune.spec.plans import is_gpu

BUSY = 75
"""The exit status when the GPUs are there, and other jobs have them."""
LOCKS_VARIABLE = "FINETUNE_GPU_LOCKS"
_LOCKS = "/tmp/prefect-finetune-gpus"
_EMULATED_GPUS = 64


def _lock(name: str) -> bool:
    """The system holds it until this process ends, however that happens. All users share these files."""
    folder = Path(os.environ.get(LOCKS_VARIABLE, _LOCKS))
    mask = os.umask(0)
    try:
        folder.mkdir(0o1777, exist_ok=True)
        with suppress(FileExistsError):
            os.close(os.open(folder / name, os.O_CREAT | os.O_EXCL, 0o444))
    finally:
        os.umask(mask)
    file = os.open(folder / name, os.O_RDONLY)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(file)
        return False
    return True


def _claim(count: int, gpu_type: str | None, emulated: bool) -> list[str]:
    installed = visible_gpus()
    fitting = [device for device, name in installed.items() if not gpu_type or is_gpu(gpu_type, name)]
    if emulated and not installed:
        fitting = list(map(str, range(_EMULATED_GPUS)))
    if len(fitting) < count:
        wanted = f"{count} x {gpu_type or 'GPU'}"
        raise InputError(f"the job asks for {wanted}, and it has {', '.join(installed.values()) or 'none'}.")
    claimed: list[str] = []
    for device in fitting:
        if len(claimed) < count and _lock(device):
            claimed.append(device)
    if len(claimed) < count:
        sys.exit(BUSY)
    return claimed


def detach(folder: Path, gpus: int, gpu_type: str | None, emulated: bool) -> None:
    """Returns in a background process, whose id and output are in `folder`. The first process ends."""
    devices = ",".join(_claim(gpus, gpu_type, emulated))
    # Numbered as nvidia-smi does, whose list was used.
    os.environ.update(CUDA_VISIBLE_DEVICES=devices, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    folder.mkdir(parents=True, exist_ok=True)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    if child := os.fork():
        (folder / "pid").write_text(str(child))
        os._exit(0)
    os.setsid()
    for source, stream in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, stream)
    print(f"Started with the GPUs {devices}." if devices else "Started.", flush=True)
