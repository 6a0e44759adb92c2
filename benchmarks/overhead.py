"""What a fully cached run costs, beside an empty flow on the same server and worker.

    python -m benchmarks.overhead

Each time runs from creating the flow run to its final state.
"""

import tests.support.environment as isolation  # isort: skip

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from prefect.deployments.runner import RunnerDeployment
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings
from prefect.types.entrypoint import EntrypointType

from benchmarks.empty import empty
from tests.support import samples
from tests.support.site import Site

_ROUNDS = 5


def _seconds(work: Callable[[], object]) -> float:
    time.sleep(1.5)  # the process of the run before is still exiting
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _compare(title: str, ours: Callable[[], object], nothing: Callable[[], object]) -> None:
    """They take turns. The first round only warms up, and fills the cache."""
    times = [(_seconds(ours), _seconds(nothing)) for _ in range(_ROUNDS + 1)]
    own, other = (median(column) for column in zip(*times[1:], strict=True))
    print(f"{title:<28}{own:>8.2f}{other:>9.2f}{own / other:>7.2f}x", flush=True)


def measure(site: Site, values: dict[str, Any]) -> None:
    from prefect_finetune.flows.finetune import glue

    def run(deployment: str, **parameters: Any) -> None:
        state = site.finished(site.start(deployment, **parameters)).state
        assert state.is_completed(), state

    options = {"work_pool_name": "finetune-local", "entrypoint_type": EntrypointType.MODULE_PATH}
    RunnerDeployment.from_flow(empty, name="empty", **options).apply()
    print(f"{'median seconds':<28}{'ours':>8}{'empty':>9}{'ratio':>8}")
    _compare("as a deployment", lambda: run("finetune/glue", **values), lambda: run("empty/empty"))
    _compare("called in a warm process", lambda: glue(**values), empty)


def main(folder: Path) -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    os.environ[isolation.STORE] = str(folder / "store")
    data = samples.make_data(folder / "data")
    model = samples.make_model(folder / "model")
    site = Site(folder, **{isolation.STORE: folder / "store"})
    with site.up(), temporary_settings({PREFECT_API_URL: site.url, PREFECT_API_AUTH_STRING: site.password}):
        measure(site, {"data": str(data), "model": str(model), "gpus": 0, "max_steps": 1})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
