"""The engine beside Trainer, TRL and `pipeline`, over one epoch of fresh rows, with loading and warm-up counted.

    python -m benchmarks.engine [bert] [lora] [dpo] [classify] [generate] [--data FOLDER]

It needs no Prefect. Without --data it needs no network either, and uses random weights and made-up rows.
Each side runs in a process of its own, with the same imports, threads and allocator settings. All of a peer's
settings are tried in the first round, and the fastest goes on.
"""

import argparse
import json
import math
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import material
from benchmarks.ours import Setting
from prefect_finetune.launch.engine import with_huge_pages

_ROWS = {
    "cpu": {"bert": 160, "lora": 32, "dpo": 32, "classify": 400, "generate": 32},
    "cuda": {"bert": 3200, "lora": 1024, "dpo": 1024, "classify": 3200, "generate": 256},
}
_COMPILED = {"torch_compile": True}


def sides(setting: Setting) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return each side's function and options. Ours comes first."""
    whole, on_gpu = setting.batch_size, setting.device == "cuda"
    ours = {"ours": ("ours.train" if material.trains(setting.work) else "ours.predict", {})}
    if setting.work == "bert":
        return ours | {"Trainer": ("peers.trainer", {}), "Trainer, compiled": ("peers.trainer", _COMPILED)}
    if material.trains(setting.work):
        name, function, sizes = "TRL", f"peers.{'dpo' if setting.work == 'dpo' else 'sft'}", (whole // 4, whole)
        tuned = {"padding-free": {"padding_free": True}, "compiled": _COMPILED}
    else:
        name, function, sizes = "pipeline", "peers.pipeline", (64, 256) if on_gpu else (8, 32)
        tuned = {} if material.is_chat(setting.work) else {"compiled": _COMPILED}
    plain = {f"{name}, {size} at once": (function, {"rows_at_once": size}) for size in sizes}
    return ours | plain | {f"{name}, {how}": (function, {"rows_at_once": whole} | tuned[how]) for how in tuned}


def _setting(fields: dict[str, Any]) -> Setting:
    return Setting(**fields | {"folder": Path(fields["folder"])})


def _one_side(fields: dict[str, Any], function: str, options: dict[str, Any], seconds: int) -> None:
    import torch

    from benchmarks.peers import hf, trl
    from prefect_finetune.engine import predict, train  # noqa: F401
    from prefect_finetune.engine.strategy.ranks import keep_freed_memory

    # transformers and TRL import on first use, which is no side's work.
    _ = hf.Trainer, hf.pipeline, hf.BertModel, hf.LlamaModel, hf.AutoTokenizer, trl.SFTTrainer, trl.DPOTrainer
    keep_freed_memory()
    setting, (module, name) = _setting(fields), function.split(".")
    signal.alarm(seconds)
    took = getattr(import_module(f"benchmarks.{module}"), name)(setting, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps([took, torch.cuda.max_memory_allocated() if setting.device == "cuda" else peak]))


def _machine(work: str, folder: str, real: bool) -> None:
    import torch

    from prefect_finetune.engine.strategy.ranks import has_bf16

    material.write_model(work, Path(folder, "model"), real)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(json.dumps([device, "bf16" if has_bf16(device) else "fp32", f"{name}, torch {torch.__version__}"]))


def _flops(fields: dict[str, Any]) -> None:
    from benchmarks.peak import needed_flops, peak_flops

    print(json.dumps([needed_flops(_setting(fields)), peak_flops(_setting(fields))]))


def _elsewhere(function: str, *arguments: Any) -> Any:
    """This process stays small, since a child's peak memory starts from its parent's. Returns None after an alarm."""
    code = f"import json, sys; from benchmarks.engine import {function} as run; run(*json.loads(sys.argv[1]))"
    command = [sys.executable, "-c", code, json.dumps(arguments, default=str)]
    done = subprocess.run(command, env=with_huge_pages(os.environ), capture_output=True, text=True)
    if done.returncode not in (0, -signal.SIGALRM):
        sys.exit(done.stderr)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def compare(work: str, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        device, precision, machine = _elsewhere("_machine", work, name, bool(options.data))
        setting = Setting(work, Path(name), device, precision, 8 if material.is_chat(work) else 16)
        rows = material.rows(work, options.rows or _ROWS[device][work], options.data)
        (setting.folder / "rows.json").write_text(json.dumps(rows))
        weights = "" if options.data else " with random weights"
        print(f"\n{work}: {len(rows)} rows, {material.HUB[work]}{weights}, {precision}, {machine}", flush=True)
        calls = {side: call for side, call in sides(setting).items() if re.search(f"^ours$|{options.peer}", side)}
        runs: dict[str, list[list[float]]] = {}
        for side, call in calls.items():
            limit = min((math.ceil(each[0][0]) for peer, each in runs.items() if peer != "ours"), default=0)
            if found := _elsewhere("_one_side", asdict(setting), *call, limit):
                runs[side] = [found]
            else:
                print(f"{side} was stopped after {limit} seconds, the time of a faster setting.", flush=True)
        best = sorted(runs.keys() - {"ours"}, key=runs.__getitem__)[:1]
        for side in ["ours", *best] * (options.rounds - 1):
            runs[side].append(_elsewhere("_one_side", asdict(setting), *calls[side], 0))
        _show(runs, *((math.nan, math.nan) if work == "generate" else _elsewhere("_flops", asdict(setting))))


def _show(runs: dict[str, list[list[float]]], needed: float, peak: float) -> None:
    medians = {side: [median(column) for column in zip(*each, strict=True)] for side, each in runs.items()}
    print(f"{'':<24}{'seconds':>9}{'ours is':>9}{f'of {peak / 1e9:,.0f} GFLOP/s':>20}{'peak MiB':>10}  each round")
    for side, (seconds, memory) in medians.items():
        ratio, rounds = seconds / medians["ours"][0], ", ".join(f"{run[0]:.1f}" for run in runs[side])
        print(
            f"{side:<24}{seconds:>9.1f}{ratio:>8.2f}x{needed / seconds / peak:>20.0%}{memory / 2**20:>10,.0f}  {rounds}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="*", default=list(_ROWS["cpu"]))
    parser.add_argument("--data", type=Path, help="as FINETUNE_TEST_DATA")
    parser.add_argument("--rows", type=int, help="how many rows to use; a longer run favours compiling")
    parser.add_argument("--peer", default="", help="run only the peers whose names match this pattern")
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns, and the median counts")
    given = parser.parse_args()
    for each in given.works:
        compare(each, given)
