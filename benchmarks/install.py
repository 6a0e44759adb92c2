"""An install from a git URL, beside one with constraints.txt.

    python -m benchmarks.install [--dry-run]

Each goes into a new environment, with the torch of this one. With --dry-run, pip only resolves and downloads.
"""

import subprocess
import sys
import tempfile
import time
import venv
from importlib.metadata import version
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]


def seconds(*options: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        wanted = [f"torch=={version('torch').partition('+')[0]}", f"git+{ROOT.as_uri()}"]
        began = time.perf_counter()
        subprocess.run([f"{folder}/bin/pip", "install", *map(str, options), *wanted], check=True, capture_output=True)
        return time.perf_counter() - began


if __name__ == "__main__":
    pinning = ["--constraint", ROOT / "constraints.txt"]
    rounds = [(seconds(*sys.argv[1:]), seconds(*sys.argv[1:], *pinning)) for _ in range(3)]
    free, pinned = map(median, zip(*rounds, strict=True))
    print(f"{free:.0f} s from a git URL, {pinned:.0f} s with constraints.txt: {free / pinned:.2f}x")
    print("each round:", ", ".join(f"{one:.0f} and {other:.0f}" for one, other in rounds))
