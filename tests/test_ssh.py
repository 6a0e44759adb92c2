"""Runs on hosts behind a real SSH server, with the store on a real S3 server."""

import json
import sys
import sysconfig
import time
import uuid

import pytest
from prefect.states import Cancelling

from prefect_finetune import __version__
from tests.support.clusters import Sshd, nodes_of, ranks_of
from tests.support.contract import TargetContract, flashcards, log_of_attempt, own_work, wait_for_steps
from tests.support.drills import attempts_of
from tests.support.environment import EMULATE_GPUS, STORE
from tests.support.processes import free_ports, params, wait_for
from tests.support.site import Site

pytestmark = [pytest.mark.ssh, pytest.mark.xdist_group("ssh")]
AWKWARD = 'it\'s a "$(touch pwned)" folder'


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    sshd = Sshd(tmp_path_factory.mktemp("sshd"))
    sshd.start()
    yield sshd
    sshd.stop()


@pytest.fixture(scope="module")
def site(tmp_path_factory, sshd, s3_url):
    settings = {STORE: f"s3://tests/{uuid.uuid4().hex}", "AWS_ENDPOINT_URL_S3": s3_url, EMULATE_GPUS: "true"}
    site = Site(tmp_path_factory.mktemp("site"), **settings)
    (sshd.folder / "nvidia-smi").write_text(
        '#!/bin/sh\nfor n in 0 1; do echo "GPU $n: NVIDIA L4 (UUID: GPU-$n)"; done\n'
    )
    (sshd.folder / "nvidia-smi").chmod(0o755)
    # With this environment's libraries in sight, pip finds every pin met, and has nothing to download.
    libraries = sysconfig.get_path("purelib")
    setup = [f'export PIP_NO_INDEX=1 PYTHONPATH={libraries}:$PYTHONPATH PATH="$HOME:{sys.base_prefix}/bin:$PATH"']
    with site.up():
        site.add_target(
            "ssh", "lab", hosts=sshd.hosts, folder=f"~/{AWKWARD}", setup=setup, silence_seconds=40, **sshd.login
        )
        yield site


@pytest.fixture
def assert_idle(site, sshd):
    def check():
        assert nodes_of(site.store.uri) == []
        assert not list(sshd.folder.glob("pwned"))

    return check


@pytest.fixture
def work(tmp_path, tiny_lm):
    return own_work(flashcards(tmp_path), tiny_lm, target="lab", gpus=0)


def sibling(site, sshd, name, **fields):
    usual = {"hosts": sshd.hosts[:1], "python": sys.executable, **sshd.login}
    site.add_target("ssh", name, **usual | fields)
    return name


class TestSsh(TargetContract):
    backends = ("ssh",)

    @pytest.fixture
    def target(self):
        return {"target": "lab", "nodes": 2, "gpus": 0}


@pytest.mark.slow
def test_jobs_never_share_a_gpu_and_the_environment_is_installed_once(site, sshd, assert_idle, work, data, tiny_model):
    holder = site.start("finetune/instruct", **work | {"gpus": 1, "max_steps": 10**6})
    wait_for_steps(site, holder)
    (ready,) = (sshd.folder / AWKWARD).glob("environments/*/ready")
    installed = ready.stat().st_mtime

    both = site.start("finetune/glue", data=data, model=tiny_model, gpus=2, target="lab", max_steps=3)
    wait_for(lambda: "has too few free GPUs" in site.logs(both), "the wait for GPUs")
    assert "Started with the GPUs 0." in site.logs(holder)
    site.api.set_flow_run_state(holder, Cancelling())

    assert site.result(both)["training"]["world_size"] == 2
    assert "Started with the GPUs 0,1." in site.logs(both)
    assert ready.stat().st_mtime == installed
    assert_idle()


@pytest.mark.slow
def test_a_dropped_connection_costs_nothing_and_a_dead_node_resumes(site, sshd, assert_idle, work):
    run_id = site.start("finetune/instruct", **work | {"nodes": 2, "max_steps": 10**6, "checkpoint_seconds": 0.5})
    wait_for_steps(site, run_id)
    ranks = ranks_of(site.store.uri)

    sshd.stop()
    wait_for(lambda: "The job goes on." in site.logs(run_id), "the warning")
    sshd.start()
    time.sleep(3)
    assert ranks_of(site.store.uri) == ranks

    nodes_of(site.store.uri)[-1].kill()
    wait_for_steps(site, run_id, attempt=1)

    assert not any(rank.is_running() for rank in ranks)
    assert "Resuming from the checkpoint" in log_of_attempt(site, run_id, 1)
    site.api.set_flow_run_state(run_id, Cancelling())
    assert site.finished(run_id).state.is_cancelled()
    lost, cancelled = attempts_of(site, run_id)
    assert lost["ended"] == "MachineLost"
    assert cancelled["ended"] in ("Cancelled", "Stopped"), "it sees the state, or gets the worker's signal first"
    assert_idle()


@pytest.mark.slow
def test_nodes_start_together_or_not_at_all(site, sshd, assert_idle, work):
    away = f"127.0.0.1:{free_ports(1)[0]}"
    target = sibling(site, sshd, "half", hosts=[sshd.hosts[0], away])
    done = site.cli("run", "instruct", *params(work | {"target": target, "nodes": 2}))
    assert done.status == 1
    assert f"needs 2 of the target's hosts, and 1 will do. Cannot reach {away}" in done.err.splitlines()[-1]
    assert_idle()


def test_target_check(site, sshd, tmp_path):
    def finding(name, **fields):
        done = site.cli("target", "check", sibling(site, sshd, name, **fields), "--json")
        (found,) = (f for f in json.loads(done.out)["findings"] if f["check"] == sshd.hosts[0])
        assert done.status == (found["status"] == "failed")
        return found["message"]

    (tmp_path / "sitecustomize.py").write_text("import prefect_finetune\nprefect_finetune.__version__ = '0.0.1'\n")
    assert finding("good") == "this version, the store, and no GPU"
    assert "is unknown, or has changed" in finding("forged", known_hosts=sshd.known_hosts("other"))
    assert f"has prefect-finetune 0.0.1, not {__version__}" in finding("old", env={"PYTHONPATH": str(tmp_path)})
