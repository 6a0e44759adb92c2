"""A team that has used a release upgrades. That very commit is installed, and writes a store and a server's records."""

import json
import os
import sys

import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_API_URL, temporary_settings

from prefect_finetune.blocks import EcsTarget
from prefect_finetune.blocks.documents import find
from prefect_finetune.deployments.install import install_target, migrate_targets
from prefect_finetune.store import open_store
from prefect_finetune.targets.saved import saved_targets, target_documents
from tests.support.environment import ROOT, STORE
from tests.support.installs import must
from tests.support.processes import cli, command, params
from tests.support.servers import prefect_server

pytestmark = pytest.mark.install
RELEASES = {"b2e9a8b": "0.3.0", "74b442a": "0.4.0"}
TARGETS = {
    "ecs": {"cluster": "gpus", "image": "trainer:1"},
    "docker": {"image": "trainer:1"},
    "slurm": {"partition": "gpu"},
    "ssh": {"hosts": ["gpu1"]},
}
SET_UP = f"""
import prefect_finetune
from prefect_finetune import blocks
from prefect_finetune.cli.targets import save_target
from prefect_finetune.deployments import install
for step in (install.install_blocks, install.install_store, install.install_deployments):
    step()
for kind, fields in {TARGETS}.items():
    save_target(getattr(blocks, kind.capitalize() + "Target"), kind, fields)
print(prefect_finetune.__version__)
"""


def saved_fields():
    targets = {target.name: target for target in saved_targets()}
    return {name: targets[name].model_dump(include=set(fields)) for name, fields in TARGETS.items()}


@pytest.mark.parametrize("commit", [pytest.param("b2e9a8b", marks=pytest.mark.slow), "74b442a"])
def test_all_that_a_release_saved_works_as_it_is(commit, tmp_path, data, tiny_model):
    if command("git", "cat-file", "-e", commit, cwd=ROOT).status:
        pytest.skip(f"this copy's history lacks {commit}")
    must("git", "archive", "--output", archive := tmp_path / "release.tar.gz", commit, cwd=ROOT)
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--target", tmp_path / "old"]
    must(sys.executable, "-m", "pip", "install", *options, archive)
    finished = {"data": str(data), "model": str(tiny_model), "gpus": 0, "max_steps": 3, "precision": "fp32"}
    endless = params(finished | {"max_steps": 10**6})

    with prefect_server(tmp_path / "server") as url, SyncPrefectClient(url) as api:
        new = {"PREFECT_API_URL": url, "cwd": tmp_path}
        old = new | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "old"), os.environ.get("PYTHONPATH", "")])}
        assert must(sys.executable, "-c", SET_UP, **old, **{STORE: "store"}).out.strip() == RELEASES[commit]
        made = cli("run", "glue", *params(finished | {"tag": "live"}), "--json", **old).json
        assert "Stopped by max_duration" in cli("run", "glue", *endless, "-p", "max_duration=15s", **old).err

        with temporary_settings({PREFECT_API_URL: url}):
            assert saved_fields() == TARGETS
            migrate_targets()
            install_target(find(EcsTarget, "ecs"))
            assert saved_fields() == TARGETS
            assert not any({"store_only", "api_url"} & each.data.keys() for each in target_documents())
        assert {pool.name for pool in api.read_work_pools()} == {"finetune-local", "finetune-ecs", "finetune-docker"}
        containers = api.read_deployment_by_name("finetune-job/ecs")
        assert containers.entrypoint is None
        assert api.create_flow_run_from_deployment(containers.id).state.is_scheduled(), "it asks for no parameters"

        run = api.create_flow_run_from_deployment(api.read_deployment_by_name("finetune/glue").id, parameters=finished)
        must("prefect", "worker", "start", "--pool", "finetune-local", "--run-once", **new)
        store, state = open_store(str(tmp_path / "store")), api.read_flow_run(run.id).state
        again = json.loads(json.loads(store.backend.read(f"results/{state.data.storage_key}"))["result"])
        assert again["model"]["cached"] == (commit != "b2e9a8b")
        assert again["metrics"] == made["metrics"]
        assert cli("show", "live", "--json", **new).json["packages"]["prefect-finetune"] == RELEASES[commit]
        resumed = cli("run", "glue", *endless, "-p", "max_duration=15s", **new)
        assert "Resuming from the checkpoint of step" in resumed.err
