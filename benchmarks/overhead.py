"""What a run costs besides its training, beside empty flows on the same server and workers.

    python -m benchmarks.overhead [cached|dispatched]

Each time runs from creating the flow run to its final state. A dispatched run goes to Prefect's Docker worker and a
stand-in for the engine, whose containers are processes.
"""

import tests.support.environment as isolation  # isort: skip

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from prefect.client.schemas.objects import FlowRun
from prefect.deployments.runner import RunnerDeployment
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.types.entrypoint import EntrypointType

from benchmarks import empty
from tests.support import samples
from tests.support.docker import Engine
from tests.support.site import Site

_ROUNDS = 5
_STAGES = ("parent starts", "parent plans and submits", "child starts", "child works", "parent ends")
_IMPORTS = "import os, prefect_finetune.engine.{}, prefect_finetune.kinds.classify.engine.running; os._exit(0)"


def _seconds(work: Callable[[], object]) -> float:
    time.sleep(1.5)  # the process of the run before is still exiting
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _medians(*works: Callable[[], object], rounds: int = _ROUNDS) -> list[float]:
    """They take turns. The first round only warms up."""
    times = [list(map(_seconds, works)) for _ in range(rounds + 1)]
    return [median(column) for column in zip(*times[1:], strict=True)]


def _stages(site: Site, runs: list[FlowRun]) -> list[float]:
    """Return the median seconds of each of `_STAGES`, by the server's own timestamps."""
    rows = []
    for run in runs:
        (child,) = site.children(run.id)
        moments = run.created, run.start_time, child.created, child.start_time, child.end_time, run.end_time
        rows.append([(end - start).total_seconds() for start, end in itertools.pairwise(moments)])
    return [median(column) for column in zip(*rows, strict=True)]


def measure(site: Site, values: dict[str, Any]) -> None:
    from prefect_finetune.flows.finetune import glue

    def run(name: str, **parameters: Any) -> FlowRun:
        deployment = site.api.read_deployment_by_name(name)
        run = site.finished(site.api.create_flow_run_from_deployment(deployment.id, parameters=parameters).id)
        assert run.state.is_completed(), run.state
        return run

    def imports() -> None:
        for module in ("train", "evaluate"):
            subprocess.run([sys.executable, "-c", f"import gc; gc.disable(); {_IMPORTS.format(module)}"], check=True)

    def show(title: str, own: float, other: float, note: str = "") -> None:
        print(f"{title:<44}{own:>8.2f}{other:>9.2f}{own / other:>7.2f}x  {note}", flush=True)

    for flow in (empty.empty, empty.parent):
        options = {"work_pool_name": "finetune-local", "entrypoint_type": EntrypointType.MODULE_PATH}
        RunnerDeployment.from_flow(flow, name="empty", **options).apply()
    print(f"{'median seconds':<44}{'ours':>8}{'empty':>9}{'ratio':>8}")
    if "dispatched" not in sys.argv:
        show("cached, as a deployment", *_medians(lambda: run("finetune/glue", **values), lambda: run("empty/empty")))
        show("cached, called in a warm process", *_medians(lambda: glue(**values), empty.empty))
    if "cached" in sys.argv:
        return
    ours: list[FlowRun] = []
    empties: list[FlowRun] = []
    own, both, loading = _medians(
        lambda: ours.append(run("finetune/glue", **values, target="box", seed=len(ours))),
        lambda: empties.append(run("parent/empty")),
        imports,
        rounds=3,
    )
    show("dispatched, one step of a tiny model", own - loading, both, f"after taking off {loading:.1f} s of imports")
    for stage, *seconds in zip(_STAGES, _stages(site, ours[1:]), _stages(site, empties[1:]), strict=True):
        show(f"  {stage}", *seconds)


def main(folder: Path) -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    os.environ[isolation.STORE] = str(folder / "store")
    data, model = samples.make_data(folder / "data"), samples.make_model(folder / "model")
    (folder / "docker").mkdir()
    with Engine(folder / "docker", ["trainer:1"]).serving() as docker:
        site = Site(folder, **{isolation.STORE: folder / "store", "DOCKER_HOST": docker.replace("http", "tcp")})
        with site.up(), temporary_settings({PREFECT_API_URL: site.url}):
            site.add_target("docker", "box", image="trainer:1")
            site.wait_for_worker("finetune-box")
            measure(site, {"data": str(data), "model": str(model), "gpus": 0, "max_steps": 1})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
