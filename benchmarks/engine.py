"""The engine beside Trainer, TRL and `pipeline`, on the same rows, global batch and precision.

    python -m benchmarks.engine [bert] [lora] [classify] [generate] [--data FOLDER]

It needs no Prefect. Without --data it needs no network either, and uses random weights and made-up rows.
Each side runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import os
import re
import resource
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
    "cpu": {"bert": 256, "lora": 48, "classify": 480, "generate": 48},
    "cuda": {"bert": 3200, "lora": 256, "classify": 30_000, "generate": 256},
}


def sides(setting: Setting) -> dict[str, list[Any]]:
    """Each one's function and its further arguments. Ours comes first."""
    on_gpu, whole = setting.device == "cuda", setting.batch_size
    if setting.work == "bert":
        return {
            "ours": ["ours.train"],
            "ours, with a checkpoint": ["ours.train", True],
            "Trainer": ["peers.trainer"],
            "accelerate's example": ["peers.example"],
        }
    if setting.work == "lora":
        parts = (whole,) if on_gpu else (1, whole)
        return {"ours": ["ours.train"]} | {f"TRL, {n} x {whole // n}": ["peers.trl", n] for n in parts}
    sizes = (64, 256) if on_gpu else (4, 16)
    return {"ours": ["ours.predict"]} | {f"pipeline, {n} at once": ["peers.pipeline", n] for n in sizes}


def _one_side(fields: dict[str, Any], function: str, *arguments: Any) -> None:
    import torch

    setting, (module, name) = Setting(**fields | {"folder": Path(fields["folder"])}), function.split(".")
    found = getattr(import_module(f"benchmarks.{module}"), name)(setting, *arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps(found | {"bytes": torch.cuda.max_memory_allocated() if setting.device == "cuda" else peak}))


def _machine(work: str, folder: str, real: bool) -> None:
    import torch

    from prefect_finetune.engine.strategy.ranks import has_bf16

    material.write_model(work, Path(folder, "model"), real)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(json.dumps([device, "bf16" if has_bf16(device) else "fp32", f"{name}, torch {torch.__version__}"]))


def _elsewhere(function: str, *arguments: Any, huge_pages: bool = False) -> Any:
    """This process stays small, since a child's peak memory starts from its parent's."""
    code = f"import json, sys; from benchmarks.engine import {function} as run; run(*json.loads(sys.argv[1]))"
    command = [sys.executable, "-c", code, json.dumps(arguments, default=str)]
    variables = with_huge_pages(os.environ) if huge_pages else None
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def compare(work: str, data: Path | None, only: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        device, precision, machine = _elsewhere("_machine", work, name, bool(data))
        setting = Setting(work, Path(name), device, precision, 8 if work == "lora" else 16, epochs=2)
        (setting.folder / "rows.json").write_text(json.dumps(material.rows(work, _ROWS[device][work], data)))
        print(f"\n{work}: {material.HUB[work]}{'' if data else ' with random weights'}, {precision}, {machine}")
        calls = {side: call for side, call in sides(setting).items() if side == "ours" or re.search(only, side)}
        runs: dict[str, list[Any]] = {side: [] for side in calls}
        for side in [*calls] * rounds:
            huge_pages = device == "cpu" and side.startswith("ours")  # as the launcher starts the engine
            runs[side].append(_elsewhere("_one_side", asdict(setting), *calls[side], huge_pages=huge_pages))
    _show(runs, "tokens/s" if work in ("bert", "lora") else "rows/s")


def _show(runs: dict[str, list[Any]], unit: str) -> None:
    medians = {side: {name: median(run[name] for run in each) for name in each[0]} for side, each in runs.items()}
    ours = medians["ours"]
    print(f"{'':<26}{'seconds':>9}{unit:>11}{'ours is':>9}{'peak MiB':>10}{'ours has':>10}  each round")
    for side, found in medians.items():
        speed, rounds = found["units"] / found["seconds"], ", ".join(f"{run['seconds']:.1f}" for run in runs[side])
        print(
            f"{side:<26}{found['seconds']:>9.2f}{speed:>11,.1f}{ours['units'] / ours['seconds'] / speed:>8.2f}x"
            f"{found['bytes'] / 2**20:>10,.0f}{ours['bytes'] / found['bytes']:>9.2f}x  {rounds}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="*", default=list(_ROWS["cpu"]))
    parser.add_argument("--data", type=Path, help="as FINETUNE_TEST_DATA")
    parser.add_argument("--peer", default="", help="run only the peers whose names match this pattern")
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns, and the median counts")
    options = parser.parse_args()
    for each in options.works:
        compare(each, options.data, options.peer, options.rounds)
