"""The engine beside Trainer, TRL and `pipeline`, over one epoch of fresh rows, with loading and warm-up counted.

    python -m benchmarks.engine [bert] [lora] [dpo] [classify] [generate] [--data FOLDER]

It needs no Prefect. Without --data it needs no network either, and uses random weights and made-up rows.
Each side runs in a process of its own, with the same imports, threads and allocator settings. All of a peer's
settings are tried in the first round, and the fastest goes on.
"""

import argparse
import gc
import json
import math
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import material
from benchmarks.ours import Setting
from prefect_finetune.launch.engine import with_huge_pages
from prefect_finetune.launch.hardware import local_gpus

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


def _call(answer: Any, log: Path, function: str, arguments: tuple[Any, ...]) -> None:
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    gc.freeze()
    answer.send(getattr(import_module("benchmarks.sides"), function)(*arguments))


def _elsewhere(function: str, *arguments: Any) -> Any:
    """Call a function of `sides` in a new process, whose peak memory is its own. Returns None after an alarm."""
    context = multiprocessing.get_context("spawn" if local_gpus() else "forkserver")  # CUDA does not survive a fork
    context.set_forkserver_preload(["benchmarks.sides"])
    mine, theirs = context.Pipe()
    with tempfile.NamedTemporaryFile("r") as log:
        (process := context.Process(target=_call, args=(theirs, Path(log.name), function, arguments))).start()
        process.join()
        if process.exitcode not in (0, -signal.SIGALRM):
            sys.exit(log.read())
    return None if process.exitcode else mine.recv()


def compare(work: str, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        device, precision, machine = _elsewhere("machine", work, Path(name), bool(options.data))
        precision = options.precision or precision
        setting = Setting(work, Path(name), device, precision, 8 if material.is_chat(work) else 16)
        rows = material.rows(work, options.rows or _ROWS[device][work], options.data)
        (setting.folder / "rows.json").write_text(json.dumps(rows))
        weights = "" if options.data else " with random weights"
        print(f"\n{work}: {len(rows)} rows, {material.HUB[work]}{weights}, {precision}, {machine}", flush=True)
        calls = {side: call for side, call in sides(setting).items() if re.search(f"^ours$|{options.peer}", side)}
        runs: dict[str, list[list[float]]] = {}
        for side, call in calls.items():
            limit = min((math.ceil(each[0][0]) for peer, each in runs.items() if peer != "ours"), default=0)
            if found := _elsewhere("one_side", setting, *call, limit):
                runs[side] = [found]
            else:
                print(f"{side} was stopped after {limit} seconds, the time of a faster setting.", flush=True)
        best = sorted(runs.keys() - {"ours"}, key=runs.__getitem__)[:1]
        for side in ["ours", *best] * (options.rounds - 1):
            runs[side].append(_elsewhere("one_side", setting, *calls[side], 0))
        _show(runs, *((math.nan, math.nan) if work == "generate" else _elsewhere("flops", setting)))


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
    parser.add_argument("--precision", choices=["bf16", "fp32"], help="by default bf16, where the device has it")
    parser.add_argument("--peer", default="", help="run only the peers whose names match this pattern")
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns, and the median counts")
    given = parser.parse_args()
    os.environ.update(with_huge_pages(os.environ))
    for each in given.works:
        compare(each, given)
