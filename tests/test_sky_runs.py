"""Runs through the real SkyPilot on its Slurm back end, with the store on a real S3 server."""

import getpass
import json
import sys

import pytest

from tests.support import missing
from tests.support.clusters import Slurm, Sshd, nodes_of, private_network, with_home
from tests.support.contract import TargetContract, flashcards, own_work, wait_for_steps
from tests.support.drills import attempts_of
from tests.support.environment import EMULATE_GPUS, ROOT, STORE
from tests.support.processes import wait_for
from tests.support.servers import s3_server
from tests.support.site import Site
from tests.support.sky import SkyPilot

pytestmark = [pytest.mark.sky, pytest.mark.slow, pytest.mark.xdist_group("sky")]
NODE = ROOT / ".venv/sky-node"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """With a login node. SkyPilot installs itself on the nodes, for which they get uv, a Python and wheels."""
    if not (NODE / "wheels").exists():
        missing("SkyPilot's packages for a node are not here: make .venv/sky-node/wheels")
    home = tmp_path_factory.mktemp("login")
    installer = f'mkdir -p "$UV_INSTALL_DIR" && ln -s {NODE}/bin/uv "$UV_INSTALL_DIR"'
    (home / "curl").write_text(f"#!/bin/sh\necho '{installer}'\n")
    (home / "curl").chmod(0o755)
    offline = {"UV_NO_INDEX": 1, "UV_OFFLINE": 1, "UV_FIND_LINKS": NODE / "wheels", "UV_CACHE_DIR": home / "uv"}
    offline |= {"PATH": f"{home}:/usr/sbin:/usr/bin:/bin:{NODE}/bin", "SKYPILOT_DISABLE_USAGE_COLLECTION": 1}
    with private_network(), Slurm(tmp_path_factory.mktemp("slurm"), prefix := with_home(home), cpus=32).up() as slurm:
        slurm.login = Sshd(home, prefix)
        slurm.login.start(offline | slurm.settings)
        try:
            yield slurm
        finally:
            slurm.login.stop()


@pytest.fixture(scope="module")
def sky(tmp_path_factory, slurm):
    sky, login = SkyPilot(tmp_path_factory.mktemp("sky"), ["slurm"]), slurm.login
    host = f"HostName 127.0.0.1\nPort {login.ports[0]}\nUser {getpass.getuser()}\nIdentityFile {login.folder}/client"
    sky.write(".slurm/config", f"Host test\n{host}\n")
    with sky.up():
        yield sky


@pytest.fixture(scope="module")
def site(tmp_path_factory, sky):
    with s3_server(tmp_path_factory.mktemp("s3")) as url:
        settings = {STORE: "s3://tests/sky", "AWS_ENDPOINT_URL_S3": url, EMULATE_GPUS: "true", "HF_TOKEN": "hf_secret"}
        site = Site(tmp_path_factory.mktemp("site"), **settings)
        with site.up():
            fields = {"sky_command": str(sky.program), "python": sys.executable, "silence_seconds": 60}
            site.add_target("sky", "clouds", clouds="slurm", long_lived_keys=True, **fields)
            yield site


@pytest.fixture
def assert_idle(site):
    return lambda: wait_for(lambda: not nodes_of(site.store.uri), "the nodes' end", 30)


def machines(site):
    return site.cli("target", "ls", "--json").json["machines"]


def test_a_second_job_takes_the_idle_machine_of_the_first(site, sky, slurm, assert_idle, data, tiny_model, tmp_path):
    first = site.start("finetune/glue", gpus=2, data=data, model=tiny_model, max_steps=3, tag="first")
    assert site.result(first)["training"]["world_size"] == 2
    (allocation,), (machine,) = slurm.jobs, machines(site)
    assert machine["cloud"] == "slurm"
    assert machine["status"] == "up"

    second = site.start("evaluate/model", gpus=1, data=data, model="@first", refresh="true")

    site.result(second)
    assert [each["machine"] for each in attempts_of(site, second)] == ["the idle slurm A100L:2"]
    assert slurm.jobs == [allocation]
    assert_idle()
    logs = [site.logs(first), site.logs(second)]
    assert all("Job submitted" in log for log in logs)
    logs += [
        file.read_text(errors="replace") for home in (sky.home, slurm.login.folder) for file in home.rglob("*.log")
    ]
    assert [log for log in logs if "testsecret" in log or "hf_secret" in log] == []


class TestSky(TargetContract):
    backends = ("sky",)

    @pytest.fixture
    def target(self):
        return {"target": "clouds", "gpus": 1}


def test_a_lost_machine_is_replaced_and_an_idle_one_removes_itself(site, slurm, assert_idle, tmp_path, tiny_lm):
    site.add_target("sky", "clouds", idle_minutes=1)
    work = own_work(flashcards(tmp_path), tiny_lm, target="clouds", gpus=1, max_steps=600, checkpoint_steps=20)
    run_id = site.start("finetune/instruct", **work)
    wait_for_steps(site, run_id, text="Saved a checkpoint")

    slurm.run("scancel", "--signal=KILL", "--full", *slurm.jobs)

    site.result(run_id)
    assert [each["ended"] for each in attempts_of(site, run_id)] == ["MachineLost", "Completed"]
    assert "Resuming from step" in site.logs(run_id)
    assert_idle()
    wait_for(lambda: not slurm.jobs, "the idle machine's end", 400)
    assert machines(site) == []


def test_removing_the_target_ends_its_machines(site, slurm):
    site.add_target("sky", "clouds", idle_minutes=30)
    done = site.cli("target", "test", "clouds", "-p", "checks=resume", "-p", "gpus=0", "--json")
    assert [each["status"] for each in done.json["checks"]] == ["passed"]
    names = [machine["name"] for machine in machines(site)]

    assert json.loads(site.cli("target", "rm", "clouds", "--json").out)["ended"] == names != []

    wait_for(lambda: not slurm.jobs, "an empty queue", 60)
