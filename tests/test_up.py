"""`up`, and deployments run through Prefect's own command on the local and Docker targets."""

import os
import re
import signal
import sqlite3
import subprocess
import threading
import time
import uuid
from contextlib import closing
from unittest.mock import Mock

import httpx
import psutil
import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import BlockDocumentUpdate, DeploymentScheduleCreate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings
from prefect.states import Cancelling, Suspended
from prefect_aws import AwsCredentials, S3Bucket

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.deployments.install import install_pool
from prefect_finetune.keys import digest
from prefect_finetune.store.tags import set_tag
from prefect_finetune.targets.base import LOCAL_POOL
from prefect_finetune.targets.docker.block import DockerTarget
from tests.support.contract import TargetContract, wait_for_steps
from tests.support.docker import Engine
from tests.support.drills import checkpoint_step
from tests.support.environment import EMULATE_GPUS, ROOT, STORE
from tests.support.installs import must
from tests.support.offers import make_run
from tests.support.processes import cli, params, process_tree, responds, wait_for
from tests.support.samples import make_data
from tests.support.servers import prefect_server
from tests.support.site import Site

pytestmark = pytest.mark.xdist_group("up")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    engine = Engine(tmp_path_factory.mktemp("docker"), ["trainer:1"])
    with engine.serving() as engine.url:
        yield engine
    for container in engine.containers.values():
        container.kill()


@pytest.fixture(scope="module")
def site(tmp_path_factory, engine):
    folder = tmp_path_factory.mktemp("site")
    settings = {STORE: folder / "store", EMULATE_GPUS: "true", "DOCKER_HOST": engine.url.replace("http", "tcp")}
    site = Site(folder, **settings, PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS=5)
    with site.up():
        yield site


@pytest.fixture(scope="module")
def box(site):
    site.add_target("docker", "box", image="trainer:1", default_for_gpus=False, silence_seconds=15)
    site.wait_for_worker("finetune-box")
    return "box"


@pytest.fixture
def assert_idle(engine):
    return lambda: wait_for(lambda: all(each.ended for each in engine.containers.values()), "the containers' end", 30)


@pytest.mark.docker
class TestLocalAndDocker(TargetContract):
    backends = ("local", "docker")

    @pytest.fixture(params=backends)
    def target(self, request):
        return {"target": request.getfixturevalue("box") if request.param == "docker" else "local", "gpus": 0}


@pytest.mark.docker
def test_suspend_saves_a_checkpoint_and_resume_goes_on_from_it(site, data, tiny_model):
    run_id = site.start(data=data, model=tiny_model, gpus=0, max_steps=10**6, seed=31)
    wait_for_steps(site, run_id)

    site.api.set_flow_run_state(run_id, Suspended())
    stopped = r"The run was suspended. Step ([\d,]+) is saved"
    saved = wait_for(lambda: re.search(stopped, site.logs(run_id)), "the checkpoint")[1].replace(",", "")
    assert site.api.read_flow_run(run_id).state_name == "Suspended"
    site.api.resume_flow_run(run_id)

    wait_for_steps(site, run_id, text=f"Resuming from the checkpoint of step {saved}.")
    site.api.set_flow_run_state(run_id, Cancelling())
    assert site.finished(run_id).state.is_cancelled()


@pytest.mark.docker
def test_a_cancel_that_the_run_sees_before_its_worker_does_is_no_crash(site, box, data, tiny_model, assert_idle):
    run_id = site.start(data=data, model=tiny_model, target=box, gpus=0, max_steps=10**6, seed=32)
    wait_for_steps(site, run_id)

    with site.worker_held(LOCAL_POOL):
        site.api.set_flow_run_state(run_id, Cancelling())
        time.sleep(4)  # the run asks every three seconds

    assert site.finished(run_id).state.is_cancelled()
    logs = site.logs(run_id)
    assert "is saved, and the same parameters resume from it" in logs
    assert "Flow run was cancelled." in logs, "Prefect knew the signal for a cancel"
    assert site.errors(run_id) == []
    assert_idle()


@pytest.mark.docker
@pytest.mark.slow
def test_a_cancel_that_no_worker_passes_on_still_stops_the_job(site, box, data, tiny_model, assert_idle):
    values = {"data": data, "model": tiny_model, "target": box, "gpus": 0, "max_steps": 10**6, "seed": 33}
    run_id = site.start(**values)
    wait_for_steps(site, run_id)

    with site.worker_held(LOCAL_POOL):
        site.api.set_flow_run_state(run_id, Cancelling())
        assert site.finished(run_id).state.is_cancelled()

    assert checkpoint_step(site, "glue", values) > 0
    assert site.errors(run_id) == []
    assert_idle()


@pytest.mark.docker
def test_up_renews_the_page_of_a_tag_that_was_moved_without_a_server(site):
    dataset = site.store.publish("dataset", {}, {"info": make_run().job.dataset.info.model_dump()})
    set_tag(site.store, "rows", dataset.path)
    page = ArtifactFilter(key={"any_": ["tag-rows"]})
    (found,) = wait_for(lambda: site.api.read_artifacts(artifact_filter=page), "the tag's page")
    assert found.description == f"The tag rows stands for {dataset.path}"


@pytest.mark.docker  # to share that suite's server and workers
def test_a_mistake_is_a_failed_run_with_one_line(site):
    run = site.finished(site.start("finetune/glue", gpus=-1))
    assert run.state.is_failed()
    assert run.state.message.endswith("gpus: -1 is not valid: it should be greater than or equal to 0.")
    assert "Traceback" not in wait_for(lambda: "gpus: -1" in (logs := site.logs(run.id)) and logs, "the logs")


@pytest.mark.docker
@pytest.mark.skipif("FINETUNE_TEST_POSTGRES" in os.environ, reason="this is about SQLite")
def test_a_submission_from_the_ui_outlasts_a_write_by_someone_else(site):
    address = f"{site.url}/deployments/{site.api.read_deployment_by_name('finetune/glue').id}/create_flow_run"
    with closing(sqlite3.connect(site.folder / "home/prefect.db", timeout=60, check_same_thread=False)) as database:
        database.execute("begin immediate")
        (release := threading.Timer(1, database.commit)).start()
        answer = httpx.post(
            address,
            json={"state": {"type": "CANCELLED"}},
            auth=tuple(site.password.split(":")),
            timeout=60,
            trust_env=False,
        )
        release.join()
    assert answer.status_code == 201


@pytest.mark.docker
def test_the_server_refuses_all_but_its_owner(site):
    own, home = site.url.removesuffix("/api"), site.settings["PREFECT_HOME"]
    with httpx.Client(base_url=site.url, trust_env=False) as stranger:
        assert stranger.post("/block_documents/filter", json={"include_secrets": True}).status_code == 401
        for origin, allowed in {own: own, "https://example.com": None}.items():
            answer = stranger.options("/flows/", headers={"Origin": origin, "Access-Control-Request-Method": "POST"})
            assert answer.headers.get("Access-Control-Allow-Origin") == allowed
    assert [(home / name).stat().st_mode & 0o077 for name in ("profiles.toml", "prefect.db")] == [0, 0]
    assert site.password not in site.log.read_text()
    assert "finetune-local" in must("prefect", "work-pool", "inspect", "finetune-local", **site.settings).out


def test_up_does_not_adopt_a_server_that_it_finds_on_its_port(prefect_url):
    refused = cli("up", "--port", httpx.URL(prefect_url).port, PREFECT_API_URL=None)
    assert refused.status == 2
    assert "may not be yours" in refused.err


@pytest.mark.docker
def test_prefect_deploy_keeps_users_schedules(site):
    glue = site.api.read_deployment_by_name("finetune/glue")
    site.api.create_deployment_schedules(glue.id, [(CronSchedule(cron="0 3 1 1 *"), False)])
    site.api.update_deployment_schedule(glue.id, glue.schedules[0].id, schedule=CronSchedule(cron="0 3 2 1 *"))
    must("prefect", "--no-prompt", "deploy", "--all", cwd=ROOT, **site.settings)
    kept = site.api.read_deployment_by_name("finetune/glue").schedules
    assert {each.schedule.cron for each in kept} == {"0 3 1 1 *", "0 3 2 1 *"}
    for each in kept:
        if each.slug:
            site.api.update_deployment_schedule(glue.id, each.id, schedule=glue.schedules[0].schedule)
        else:
            site.api.delete_deployment_schedule(glue.id, each.id)


@pytest.mark.install
@pytest.mark.slow
def test_prefect_deploy_gives_the_same_deployments_on_a_server_with_a_password(site, tmp_path, data):
    def deployments(api):
        fields = {"name", "entrypoint", "parameters", "parameter_openapi_schema", "work_pool_name", "pull_steps"}
        schedules = {"schedules": {"__all__": {"slug", "schedule", "active", "parameters"}}}
        found = (each for each in api.read_deployments() if each.work_pool_name == "finetune-local")
        return {each.entrypoint: each.model_dump(include=dict.fromkeys(fields, True) | schedules) for each in found}

    with prefect_server(tmp_path / "server", PREFECT_SERVER_API_AUTH_STRING="team:secret") as url:
        refused = cli("up", PREFECT_API_URL=url)
        assert refused.status == 1
        assert "Set PREFECT_API_AUTH_STRING" in refused.err

        own = {"PREFECT_API_URL": url, "PREFECT_API_AUTH_STRING": "team:secret", STORE: tmp_path / "store"}
        must("prefect", "--no-prompt", "deploy", "--all", cwd=ROOT, **own)
        with SyncPrefectClient(url, auth_string="team:secret") as api:
            assert deployments(api) == deployments(site.api)
            assert len(deployments(api)) == 18
            deployment = api.read_deployment_by_name("download/dataset")
            run = api.create_flow_run_from_deployment(deployment.id, parameters={"data": str(data)})
            must("prefect", "worker", "start", "--pool", "finetune-local", "--run-once", cwd=tmp_path, **own)
            assert api.read_flow_run(run.id).state.message == "Rows: 35 train, 7 validation, 3 test"


def test_up_is_safe_to_repeat_and_stops_all_that_it_started(tmp_path):
    site = Site(tmp_path, **{STORE: tmp_path / "store"})

    def stop(process, number):
        started = process_tree(process.pid)
        process.send_signal(number)
        assert process.wait(120) == 0
        assert len(started) >= 3
        assert psutil.wait_procs(started, timeout=10)[1] == []
        assert not responds(f"{site.url}/health")
        assert "AUTH_STRING" not in (tmp_path / "home/profiles.toml").read_text()

    with site.up() as process:
        glue = site.api.read_deployment_by_name("finetune/glue")
        site.api.create_deployment_schedules(glue.id, [(CronSchedule(cron="0 3 1 1 *"), False)])
        (weekly,) = glue.schedules
        assert weekly.slug == "weekly"
        assert weekly.active is False
        assert weekly.parameters["promote"] == "mrpc-production"
        site.api.update_deployment_schedule(glue.id, weekly.id, active=True, schedule=CronSchedule(cron="0 3 2 1 *"))
        site.wait_for_worker("finetune-local")
        default = site.api.read_block_document_by_name("default", "finetune-store")
        site.api.update_block_document(default.id, BlockDocumentUpdate(data={"folder": "not absolute"}))
        stop(process, signal.SIGINT)
    with site.up() as process:
        wait_for(lambda: "Warning: The block finetune-store/default is wrong" in site.log.read_text(), "the warning")
        again = site.api.read_deployment_by_name("finetune/glue")
        assert again.id == glue.id
        assert {each.schedule.cron: each.active for each in again.schedules} == {"0 3 1 1 *": False, "0 3 2 1 *": True}
        stop(process, signal.SIGTERM)


@pytest.mark.docker
@pytest.mark.slow
def test_a_schedule_starts_a_machine_only_when_the_data_has_changed(site, engine, box, tmp_path, tiny_model):
    folder, deployment = (
        make_data(tmp_path / "weekly", validation=40),
        site.api.read_deployment_by_name("finetune/glue"),
    )
    values = {"data": str(folder), "model": str(tiny_model), "target": box, "gpus": 0, "promote": "scheduled"}
    values |= {"max_steps": 40, "lr": 3e-3}
    every = DeploymentScheduleCreate(schedule=CronSchedule(cron="* * * * * */20"), parameters=values, slug="drill")
    (schedule,), seen = site.api.create_deployment_schedules(deployment.id, [every]), set()

    def begun():
        runs = [run for run in site.api.read_flow_runs() if run.auto_scheduled and not run.state.is_scheduled()]
        return {run.id for run in runs} - seen

    def fire():
        """The schedule is off while a run works, so that its firings come one by one."""
        site.api.update_deployment_schedule(deployment.id, schedule.id, active=True)
        seen.add(run_id := wait_for(begun, "a scheduled run").pop())
        site.api.update_deployment_schedule(deployment.id, schedule.id, active=False)
        return site.result(run_id), run_id

    first, _ = fire()
    containers = len(engine.containers)
    second, run_id = fire()
    assert first["promotion"]["outcome"] == "promoted"
    assert second["promotion"]["outcome"] == "unchanged"
    assert second["model"] == first["model"] | {"cached": True}
    assert second["attempts"] == []
    assert len(engine.containers) == containers
    idle = f"Neither the data nor the model has changed since the run {first['run']}, so no machine starts."
    wait_for(lambda: idle in site.logs(run_id), "the reason")

    file = folder / "mrpc" / "train.jsonl"
    file.write_text(file.read_text().replace("cat", "dog", 1))
    third, _ = fire()
    assert third["changes"]["data"].endswith("rows: 1 new or edited, 1 removed or replaced")
    assert third["model"]["cached"] is False, "one machine scores both"
    assert len(engine.containers) == containers + 1, "one machine scores both"
    assert third["promotion"]["holder"] == first["model"]["id"]
    assert third["promotion"]["rows"] == 40


@pytest.mark.docker
def test_the_docker_worker_asks_for_gpus_and_shared_memory(site, engine, box, data, tiny_model):
    values = {"data": data, "model": tiny_model, "gpus": 2, "target": box, "max_steps": 2}
    result = site.cli("run", "glue", *params(values), "--json").json

    host = engine.created[-1]["HostConfig"]
    assert [(each["DeviceIDs"], each["Capabilities"]) for each in host["DeviceRequests"]] == [(["0", "1"], [["gpu"]])]
    assert host["ShmSize"] == 8 * 2**30
    assert host["AutoRemove"]
    assert host["Binds"] == [f"{site.store.uri}:{site.store.uri}"]
    assert result["training"]["world_size"] == 2


@pytest.mark.docker
@pytest.mark.slow
def test_cancelling_a_docker_job_checkpoints_and_ends_its_container(site, engine, box, data, tiny_model):
    count = len(engine.containers)
    values = {"data": data, "model": tiny_model, "gpus": 1, "target": box, "max_steps": 1_000_000}
    run_id = site.start(**values)
    wait_for_steps(site, run_id)
    container = engine.containers[str(count)]
    (child,) = site.children(run_id)

    site.api.set_flow_run_state(child.id, Cancelling())

    assert site.finished(run_id).state.is_cancelled()
    wait_for(lambda: container.ended, "the container's end")
    assert checkpoint_step(site, "glue", values) > 0


@pytest.mark.docker
def test_a_container_gets_an_s3_stores_keys_from_the_worker_and_nothing_of_prefects(site, engine, box, s3_url):
    client = {"endpoint_url": s3_url}
    keys = AwsCredentials(aws_access_key_id="testkey", aws_secret_access_key="testsecret", aws_client_parameters=client)
    store = FinetuneStore(bucket=S3Bucket(bucket_name="tests", bucket_folder=uuid.uuid4().hex, credentials=keys))
    with temporary_settings({PREFECT_API_URL: site.url, PREFECT_API_AUTH_STRING: site.password}):
        store.save(f"at-{digest(store.uri)[:12]}")

    done = site.cli("target", "test", box, "-p", "gpus=0", "-p", "checks=collectives", **{STORE: store.uri})

    assert done.status == 0, done.err
    given = engine.created[-1]["Env"]
    assert "AWS_SECRET_ACCESS_KEY=testsecret" in given
    assert [each for each in given if each.startswith("PREFECT_") and not each.startswith("PREFECT__")] == []
    assert "testsecret" not in str([run.job_variables for run in site.api.read_flow_runs()])


@pytest.mark.docker
def test_the_image_runs_a_job_on_a_real_engine(tmp_path, data, tiny_model):
    if not (host := os.environ.get("FINETUNE_TEST_DOCKER_HOST")):
        pytest.skip("FINETUNE_TEST_DOCKER_HOST does not name a Docker engine")
    image = f"prefect-finetune-test:{uuid.uuid4().hex[:8]}"
    subprocess.run(["docker", "--host", host, "build", "--tag", image, ROOT], check=True)
    site = Site(tmp_path, **{STORE: tmp_path / "store", "DOCKER_HOST": host})
    try:
        with site.up():
            site.add_target("docker", "real", image=image)
            site.wait_for_worker("finetune-real")
            result = site.result(site.start(data=data, model=tiny_model, target="real", gpus=0, processes=2))
    finally:
        subprocess.run(["docker", "--host", host, "rmi", "--force", image], check=True)
    assert result["training"]["world_size"] == 2


def test_a_pool_that_another_process_has_just_made_is_no_error(api, monkeypatch):
    install_pool(target := DockerTarget(image="i", work_pool="contested"))
    monkeypatch.setattr(SyncPrefectClient, "read_work_pool", Mock(side_effect=ObjectNotFound(Exception())))
    install_pool(target)
    monkeypatch.undo()
    assert api.read_work_pool("contested").type == "docker"
