"""Checkers that we did not write, on what is shipped and on the scripts that are sent to machines."""

import subprocess
import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from prefect_finetune.blocks import FinetuneStore, SlurmTarget, SshTarget
from prefect_finetune.spec.compute import Compute
from prefect_finetune.targets.allocation import Request
from prefect_finetune.targets.cluster.install import Installation
from prefect_finetune.targets.cluster.shell import Finished, Shell
from prefect_finetune.targets.ecs.stack_template import Choices
from prefect_finetune.targets.sky.task import MachineSettings, launch_arguments
from prefect_finetune.targets.slurm.allocation import Cluster, batch_script
from tests.support.environment import ROOT
from tests.support.stack import Deployed


def assert_sound_script(text, *options):
    done = subprocess.run(["shellcheck", "--shell=bash", *options, "-"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[:3000] + done.stderr


@pytest.mark.parametrize("file", [ROOT / ".ci/run", *ROOT.glob("src/**/*.sh")], ids=lambda file: file.name)
def test_a_shipped_script(file):
    assert_sound_script(file.read_text())


def test_the_user_data():
    user_data = Deployed(Choices(name="aws")).user_data
    assert_sound_script(user_data)
    assert len(user_data.encode()) <= 16 * 1024, "EC2's limit"


def test_the_installation_on_a_host():
    assert_sound_script(Installation("~/the folder", "https://index.example/cu126").script)


def test_the_job_of_a_rented_machine(tmp_path):
    request = Request("a", "s3://team", Compute(gpus=1), environment={"A": "b c"}).placed(infra="gcp", cluster="a")
    launch_arguments(request, MachineSettings(5, 256), 0, tmp_path)
    assert_sound_script((tmp_path / "job.sh").read_text())


@pytest.mark.parametrize("target", [SlurmTarget(setup=["module load cuda"]), SshTarget(hosts=["one"])])
def test_all_that_a_job_sends_to_a_cluster(target, tmp_path, monkeypatch):
    scripts = []

    def succeed(shell, script, *_, **__):
        scripts.append(script)
        is_first_look_for_a_node = script.endswith('cmdline"') and len(scripts) == 1
        answer = "7" if "sbatch" in script else "JobId=7 JobState=RUNNING" if "job 7" in script else ""
        return Finished(int(is_first_look_for_a_node), answer, "")

    monkeypatch.setattr(Shell, "run", succeed)
    monkeypatch.setattr(Shell, "address", "one")
    store = FinetuneStore.at("s3://team")
    request = target.request("token", store, compute=Compute(gpus=0))

    allocation = target.start(request, store)
    allocation.status()
    allocation.new_output()
    allocation.release()

    assert any("prefect_finetune.launch.node" in script for script in scripts)
    for script in scripts:
        assert_sound_script(script, "--exclude=SC2016")  # a batch script is quoted so that it does not expand here


@pytest.mark.parametrize("mpirun", [None, ["--tag-output"]])
def test_a_batch_script(mpirun):
    cluster = Cluster(Shell(None), "~/the venv/bin/python", "logs", ["module load cuda"], mpirun=mpirun)
    assert_sound_script(batch_script(cluster, Request("a", "s3://team"), []))


def test_the_dockerfile():
    done = subprocess.run(["hadolint", "--no-color", ROOT / "Dockerfile"], capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stdout == ""


def test_the_image_looks_where_gke_puts_the_driver():
    settings = (ROOT / "Dockerfile").read_text().split()
    assert "PATH=/opt/venv/bin:$PATH:/usr/local/nvidia/bin" in settings
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in settings


def test_only_the_tested_release_of_torch_is_declared():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (each.specifier for each in map(Requirement, dependencies) if each.name == "torch")
    major, minor, _ = Version(version("torch")).release
    assert list(allowed.filter(f"{major}.{minor + step}.0" for step in (-1, 0, 1))) == [f"{major}.{minor}.0"]
