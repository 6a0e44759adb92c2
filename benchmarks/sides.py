"""What runs in the benchmark's child processes. Importing this loads all that any side needs, which is not timed."""

import resource
import signal
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import peft.tuners.lora.bnb  # noqa: F401
import torch
from transformers import AutoTokenizer, BertModel, LlamaModel, Trainer, pipeline  # noqa: F401
from trl import DPOTrainer, SFTTrainer  # noqa: F401

from benchmarks import material
from benchmarks.ours import Setting
from benchmarks.peak import needed_flops, peak_flops
from prefect_finetune.engine import predict, train  # noqa: F401
from prefect_finetune.engine.strategy.ranks import has_bf16, keep_freed_memory

_SETTLING_SECONDS = 8
"""A virtual machine's host takes freed memory back after some seconds. Until then, the next side gets it cheaply."""


def machine(work: str, folder: Path, real: bool) -> tuple[str, str, str]:
    material.write_model(work, folder / "model", real)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    return device, "bf16" if has_bf16(device) else "fp32", f"{name}, torch {torch.__version__}"


def one_side(setting: Setting, function: str, options: dict[str, Any], limit: int) -> tuple[float, int]:
    """Return the seconds and the peak bytes. After `limit` seconds, unless that is 0, the process ends."""
    time.sleep(_SETTLING_SECONDS)
    keep_freed_memory()
    signal.alarm(limit)
    module, name = function.split(".")
    seconds = getattr(import_module(f"benchmarks.{module}"), name)(setting, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return seconds, torch.cuda.max_memory_allocated() if setting.device == "cuda" else peak


def flops(setting: Setting) -> tuple[int, float]:
    return needed_flops(setting), peak_flops(setting)
