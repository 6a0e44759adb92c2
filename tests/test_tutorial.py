"""The tutorial's commands and the examples, as they are written, with real models."""

import re
import shutil
import sys
from contextlib import ExitStack
from itertools import groupby

import httpx
import pytest
from prefect.client.orchestration import SyncPrefectClient

from prefect_finetune.store import open_store
from prefect_finetune.store.tags import read_tag
from tests.support import missing
from tests.support.environment import ROOT, STORE
from tests.support.processes import command, free_ports, running, wait_for
from tests.support.servers import prepare_home
from tests.support.site import Site, password_in

pytestmark = pytest.mark.install


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "examples", tmp_path / "examples")


def succeeding(*words, **options):
    done = command(*words, **options)
    if "Cannot reach the Hub" in done.out + done.err:
        missing("the Hub is out of reach")
    assert done.status == 0, f"{words[-1]}\n{done.out}{done.err}"
    return done.out + done.err


@pytest.mark.slow
def test_the_tutorial(folder, tmp_path):
    (port,), said, log = free_ports(1), [], tmp_path / "up.log"
    settings = {"PREFECT_HOME": prepare_home(tmp_path / "home"), "PREFECT_API_URL": None, STORE: None}
    # The first block installs, which test_install.py covers.
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)[1:]
    with ExitStack() as stack:
        for language, text in blocks:
            if text == "prefect-finetune up\n":
                up = stack.enter_context(running([*text.split(), "--port", port], log, 60, folder, **settings))
                wait_for(lambda: "Ready." in log.read_text() or up.poll() is not None, "up")  # noqa: B023
            else:
                typed = re.sub(r"^(source|cd) .*", "", text.replace("4200", str(port)), flags=re.MULTILINE)
                program = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
                said.append(succeeding(*program, typed, cwd=folder, **settings))
        with SyncPrefectClient(
            f"http://127.0.0.1:{port}/api", auth_string=password_in(settings["PREFECT_HOME"])
        ) as api:
            (schedule,) = api.read_deployment_by_name("finetune/tickets").schedules

    assert schedule.active
    assert schedule.schedule.cron == "0 3 * * 1"
    assert re.search(r"Promotion: +production moves to", "".join(said))
    assert "Neither the data nor the model has changed" in log.read_text()
    assert "all-MiniLM-L6-v2" in (folder / "report.html").read_text()
    assert said[-1].split()[0] == "billing"
    assert "Traceback" not in "".join([*said, log.read_text()])


def test_three_weeks_by_the_guide_and_by_the_example(api, store, folder, tmp_path):
    (port,) = free_ports(1)
    guide = (ROOT / "docs/production.md").read_text().replace("8000", str(port))
    said = []
    served = []

    def serves_the_tag():
        held = read_tag(open_store(str(store)), "inbox").artifact
        model = httpx.get(f"http://127.0.0.1:{port}/health", timeout=120).json()["model"]
        return held == f"models/{model}" and model

    with ExitStack() as stack:
        server = None
        for language, text in re.findall(r"```(sh|python)\n(.*?)```", guide, re.DOTALL):
            if text.startswith("prefect-finetune serve"):
                server = stack.enter_context(running(text.split(), log := tmp_path / "serve.log", 30, folder))
                wait_for(lambda: "Serving" in log.read_text() or server.poll() is not None, "serve")  # noqa: B023
            else:
                program = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
                said.append(succeeding(*program, text, cwd=folder))
            if server:
                served.append(wait_for(serves_the_tag, "the tag's model"))

    first, second, last = (model for model, _ in groupby(served))
    assert first == last != second
    for expected in (
        '"prediction": "billing"',
        "Drift: +These rows differ",
        'Classes: added "bug"',
        "inbox: withdrawn",
    ):
        assert re.search(expected, "".join(said)), expected

    printed = succeeding(sys.executable, "three_weeks.py", cwd=folder)  # on the same rows, so its training is cached
    assert "Week 1: ['billing']" in printed
    assert "Drift: True" in printed
    assert "Week 2: ['bug']" in printed
    assert re.search(r"Week 3: \['(account|billing|delivery)'\]", printed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "printed"), [("instruct_then_preference", "reward_accuracy"), ("sweep_then_predict", "has routed 3")]
)
def test_an_example(api, store, folder, name, printed):
    assert printed in succeeding(sys.executable, f"{name}.py", cwd=folder)


@pytest.mark.slow
def test_a_promotion_starts_an_export(folder, tmp_path):
    site = Site(tmp_path, **{STORE: tmp_path / "store", "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "true"})
    log = tmp_path / "weekly.log"
    with site.up(), running([sys.executable, "-u", "weekly_retrain.py"], log, 30, folder, **site.settings) as script:
        wait_for(lambda: "is being served" in log.read_text() or script.poll() is not None, "the first training")
        assert script.poll() is None, log.read_text()
        export = site.api.read_deployment_by_name("export/model")
        (run,) = wait_for(
            lambda: [each for each in site.api.read_flow_runs() if each.deployment_id == export.id], "an export"
        )
        assert site.result(run.id)["export"]["format"] == "onnx"
