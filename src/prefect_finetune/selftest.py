"""Check that this machine trains correctly. It needs no network, no Prefect and no data."""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from prefect_finetune.errors import FinetuneError
from prefect_finetune.launch.engine import run_engine
from prefect_finetune.launch.hardware import local_gpus, local_hardware
from prefect_finetune.launch.selftest import SelfTestRunner, as_json
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import CheckResult, Event, Note, SelfTestJob


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m prefect_finetune.selftest", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="Leave out the model families, and use smaller models.")
    parser.add_argument("--json", action="store_true", help="Print the checks as one JSON object.")
    parser.add_argument("--gpus", type=int, help="How many to use; 0 is two CPU processes. Default: all.")
    parser.add_argument("--only", action="append", default=[], metavar="CHECK", help="Make just this check.")
    return parser.parse_args()


def _show(event: Event, as_json: bool) -> None:
    if isinstance(event, CheckResult):
        print(event, file=sys.stderr if as_json else sys.stdout, flush=True)
    elif isinstance(event, Note) and event.level == "warning":
        print(event.message, file=sys.stderr, flush=True)


def _run(options: argparse.Namespace) -> list[CheckResult]:
    gpus = len(local_gpus()) if options.gpus is None else options.gpus
    hardware = local_hardware(Compute.parse({"gpus": gpus, "processes": 1 if gpus else 2}), emulated=False)
    # The engine must find this very package, which need not be installed.
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory(prefix="prefect-finetune-") as store:
        job = SelfTestJob(store=store, hardware=hardware, quick=options.quick, only=options.only)
        test = SelfTestRunner(partial(_show, as_json=options.json))
        return test.run(job, lambda job, listen, reason_to_stop: run_engine(job, listen, environment, reason_to_stop))


def main() -> int:
    options = _options()
    try:
        results = _run(options)
    except FinetuneError as error:
        print(f"Error: {error}", file=sys.stderr)
        if options.json:
            print(json.dumps({"checks": [], "error": {"kind": error.name, "message": str(error)}}, indent=2))
        return error.exit_status
    counts = Counter(result.status for result in results)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(json.dumps(as_json(results), indent=2) if options.json else summary)
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
