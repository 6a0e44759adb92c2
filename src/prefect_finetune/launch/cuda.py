"""Whether the installed build of torch can use this machine's GPUs, found without loading torch."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

from prefect_finetune.errors import InputError
from prefect_finetune.spec.plans import is_gpu

OTHER_BUILD = "install torch's build for CUDA 12.6 (an SSH target and the Dockerfile take the index that has it)"
_LEAST_DRIVER = {12: 525, 13: 580}
_TURING = 7.5
"""The lowest compute capability that CUDA 13 has code for. A V100's is 7.0."""


def is_before_turing(gpu: str) -> bool:
    """Whether a GPU of this name is too old for torch's default build, and so for our image."""
    return any(is_gpu(name, gpu) for name in ("K80", "M60", "P4", "P40", "P100", "V100", "V100S"))


def nvidia_smi(*options: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, timeout=60).stdout
    except FileNotFoundError:
        return ""
    except subprocess.TimeoutExpired:
        raise InputError("gpus: nvidia-smi does not answer. Check the driver, or set gpus=0.") from None


def _torch_cuda() -> int | None:
    """The major version of CUDA that torch was built for."""
    package = find_spec("torch")
    if not package or not package.origin:
        return None
    found = re.search(r"^cuda\b.*= '(\d+)", Path(package.origin).with_name("version.py").read_text(), re.MULTILINE)
    return int(found[1]) if found else None


def require_usable(gpus: list[str]) -> None:
    """Refuse GPUs that torch cannot use. What nvidia-smi does not say is left for the engine to find."""
    needed = _torch_cuda() if gpus else None
    if not needed:
        return
    # The version of CUDA counts and not the driver's own, since NVIDIA's compatibility package raises the first.
    offered = re.search(r"CUDA (?:UMD )?Version: *((\d+)\.\d+)", nvidia_smi())
    if offered and int(offered[2]) < needed:
        driver = f"driver {_LEAST_DRIVER[needed]} or later" if needed in _LEAST_DRIVER else "a newer driver"
        raise InputError(
            f"gpus: torch is built for CUDA {needed}, which needs {driver}, and this machine's driver goes up to "
            f"CUDA {offered[1]}. Update the driver, or {OTHER_BUILD}."
        )
    listing = nvidia_smi("--query-gpu=name,compute_cap", "--format=csv,noheader")
    for name, capability in re.findall(r"^(.*), (\d+\.\d+)$", listing, re.MULTILINE):
        if needed >= 13 and name in gpus and float(capability) < _TURING:
            raise InputError(
                f"gpus: torch is built for CUDA {needed}, which does not support the {name}. "
                f"Choose a newer GPU, or {OTHER_BUILD}."
            )
