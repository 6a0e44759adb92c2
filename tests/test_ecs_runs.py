"""Runs on ECS that go as planned, or never get a machine."""

import json
import re
import shutil
import time

import pytest
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings
from prefect.states import Cancelling

from prefect_finetune.blocks import EcsTarget
from tests.support.aws import NO_CAPACITY
from tests.support.drills import TARGET, attempts_of, child_of, provider_of, run_of
from tests.support.processes import command, params, running, wait_for
from tests.support.samples import make_data

pytestmark = [pytest.mark.ecs, pytest.mark.xdist_group("ecs runs")]


@pytest.fixture
def mrpc(request, tmp_path):
    """The real rows where they are at hand, else made-up ones of the same sizes."""
    try:
        return shutil.copytree(request.getfixturevalue("real_glue") / "mrpc", tmp_path / "inputs/data")
    except pytest.skip.Exception:
        return make_data(tmp_path / "inputs/data", train=3668, validation=408)


def test_the_cards_command(site, cloud, mrpc, tiny_model, tmp_path):
    inputs = {"data": mrpc, "model": shutil.copytree(tiny_model, tmp_path / "inputs/model"), "epochs": 1}
    # The container has its own home and no Hub. Once it starts, the coordinator's inputs are gone as well.
    cloud.before_start = lambda: shutil.rmtree(tmp_path / "inputs", ignore_errors=True)

    words = ["prefect", "deployment", "run", "finetune/glue", *params({"gpus": 2} | inputs, "--param")]
    run_id = re.search(r"UUID: (\S+)", command(*words, **site.settings).out)[1]

    result = site.result(run_id)
    (task,) = cloud.tasks
    assert task.override["resourceRequirements"] == [{"type": "GPU", "value": "2"}]
    assert task.override["cpu"] == 24 * 1024
    assert task.override["memory"] == int(192 * 1024 * 0.85 / 2)
    assert not any(str(site.folder) in value for value in task.environment.values())
    assert str(site.port) not in str(task.request), "a task cannot reach the Prefect API"
    assert site.password not in str(task.request)
    assert site.artifacts(run_id)["progress-fine-tune"] == 100
    training = site.store.load(f"models/{result['model']['id']}").details["training"]
    assert training["world_size"] == 2
    assert training["emulated"]
    assert training["steps"] == 230
    assert result["dataset"]["rows"]["train"] == 3668
    assert result["metrics"]["validation"]["rows"] == 408
    assert [child.state_name for child in site.children(run_id)] == ["Completed"]
    assert "rents g5.12xlarge, a 4-GPU machine" in site.artifacts(run_id)["plan"]
    assert result["spend"]["gpu_seconds"] == pytest.approx(2 * result["spend"]["machine_seconds"], abs=0.2)


@pytest.mark.slow
def test_one_task_trains_without_a_gpu_and_another_scores_with_one(site, cloud, job):
    on_cpu = site.cli("run", "glue", *params(job | {"gpus": 0, "target": "aws"}), "--json").json
    scored = {"model": f"@{on_cpu['model']['id']}", "data": job["data"], "gpus": 1, "refresh": "true"}
    assert site.cli("run", "evaluate/model", *params(scored), "--json").json["metrics"] == on_cpu["metrics"]

    asked = [task.override["resourceRequirements"] for task in cloud.tasks]
    assert asked == [[], [{"type": "GPU", "value": "1"}]]
    (definition,) = cloud.client("ecs").list_task_definitions()["taskDefinitionArns"]
    described = cloud.client("ecs").describe_task_definition(taskDefinition=definition)["taskDefinition"]
    assert described["containerDefinitions"][0]["linuxParameters"]["sharedMemorySize"] == 8192

    again = site.cli("run", "glue", *params(job | {"gpus": 0, "target": "aws"}), "--json")
    assert again.json["model"]["cached"]
    assert again.json["attempts"] == []
    assert len(cloud.tasks) == 2
    assert "no machine starts" in again.err


@pytest.mark.slow
def test_no_free_gpu_moves_to_the_next_offer_and_then_gives_up(site, cloud, job):
    cloud.refuses = lambda request: "RESOURCE:GPU"

    done = site.cli("run", "glue", *params(job))

    assert done.status == 1
    assert "Error: No machine could be had: tried g5.12xlarge (spot), g5.12xlarge." in done.err
    assert "RESOURCE:GPU" in done.err.splitlines()[-1]
    assert list(dict.fromkeys(map(provider_of, cloud.refused))) == ["big-spot", "big"]


def test_an_offer_that_auto_scaling_cannot_start_is_left_with_awss_reason(site, cloud, job):
    site.add_target("ecs", "patient", **TARGET | {"capacity_seconds": 600, "work_pool": "finetune-aws"})
    cloud.fates = ["no capacity", "CannotPullContainerError: far enough"]

    done = site.cli("run", "glue", *params(job | {"target": "patient"}))

    assert f"Attempt 1 ended: AWS could not start a machine: {NO_CAPACITY} Trying g5.12xlarge." in done.err
    assert [provider_of(task.request) for task in cloud.tasks] == ["big-spot", "big"]


@pytest.mark.slow
def test_a_task_stuck_in_provisioning_is_stopped_and_the_next_offer_runs(site, cloud, job):
    cloud.fates = ["provisioning"]

    result = site.cli("run", "glue", *params(job), "--json").json

    stuck, second = cloud.tasks
    assert [provider_of(task.request) for task in cloud.tasks] == ["big-spot", "big"]
    assert stuck.stop_asked_at < second.created
    assert child_of(site, stuck).state.is_cancelled()
    assert result["attempts"][0]["reason"] == "No machine came within 0:00:20."
    assert [(a["ended"], a["seconds"] > 0) for a in result["attempts"]] == [("NoCapacity", False), ("Completed", True)]
    hours = (result["spend"]["machine_seconds"] + 18 * 60) / 3600
    assert result["spend"]["estimated_dollars"] == pytest.approx(6 * hours, abs=1e-3)


@pytest.mark.parametrize("delivered", [pytest.param(True, marks=pytest.mark.slow), False])
def test_a_task_that_stops_with_no_container_ends_the_run_at_once(site, cloud, job, monkeypatch, delivered):
    cloud.fates = ["CannotPullContainerError: pull access denied for trainer"]
    if not delivered:
        monkeypatch.setattr(cloud, "queue", cloud.client("sqs").create_queue(QueueName="unread")["QueueUrl"])

    done = site.cli("run", "glue", *params(job))

    (task,) = cloud.tasks
    assert done.status == 1
    assert "Error: The ECS task stopped before its container ran (CannotPullContainerError" in done.err
    assert child_of(site, task).state.is_final()


def test_no_worker_on_the_pool(site, cloud, job):
    # `up` starts a worker for each new target, except on a pool that it did not make.
    site.api.create_work_pool(WorkPoolCreate(name="unstaffed", type="ecs"))
    with temporary_settings({PREFECT_API_URL: site.url, PREFECT_API_AUTH_STRING: site.password}):
        EcsTarget(**TARGET, work_pool="unstaffed").save("idle")
        try:
            run = site.finished(site.start(target="idle", **job))
        finally:
            EcsTarget.delete("idle")

    assert run.state.is_failed()
    assert run.state.message == "No worker is polling the work pool unstaffed. Start one with `prefect-finetune up`."
    assert site.children(run.id) == []
    assert cloud.tasks == []


@pytest.fixture
def full_queue(site):
    site.api.update_work_pool("finetune-aws", WorkPoolUpdate(concurrency_limit=0))
    yield
    site.api.update_work_pool("finetune-aws", WorkPoolUpdate(concurrency_limit=None))


def test_a_cancel_while_queued(site, cloud, job, full_queue):
    run_id = site.start(**job)
    wait_for(lambda: site.children(run_id), "the job's flow run")

    site.api.set_flow_run_state(run_id, Cancelling())

    assert site.finished(run_id).state.is_cancelled()
    assert site.finished(site.children(run_id)[0].id).state.is_cancelled()
    assert cloud.tasks == []


@pytest.mark.slow
def test_a_pool_that_stops_taking_work_while_the_job_is_queued(site, cloud, job, full_queue):
    run_id = site.start(**job)
    wait_for(lambda: site.children(run_id), "the job's flow run")
    site.api.update_work_pool("finetune-aws", WorkPoolUpdate(is_paused=True))
    try:
        run = site.finished(run_id)
    finally:
        site.api.update_work_pool("finetune-aws", WorkPoolUpdate(is_paused=False))
    assert run.state.message == "The work pool finetune-aws is paused. Resume it in the Prefect UI."
    assert [child.state_name for child in site.children(run_id)] == ["Cancelled"]
    assert [row["ended"] for row in attempts_of(site, run_id)] == ["TargetError"]


@pytest.mark.slow
def test_a_cancel_while_provisioning(site, cloud, job):
    cloud.fates = ["provisioning"] * 2
    run_id = site.start(**job)
    (task,) = wait_for(lambda: list(cloud.tasks), "a task")

    site.api.set_flow_run_state(run_id, Cancelling())
    cancelled = time.monotonic()

    assert site.finished(run_id).state.is_cancelled()
    assert task.stop_asked_at - cancelled < 30
    assert cloud.tasks == [task]
    assert child_of(site, task).state.is_cancelled()


@pytest.mark.slow
def test_a_retry_first_stops_the_task_that_a_dead_coordinator_left(site, cloud, job, tmp_path):
    cloud.fates = ["provisioning", "CannotPullContainerError: far enough"]
    start = ["prefect-finetune", "run", "glue", *params(job)]
    with running(start, tmp_path / "log", **site.settings) as coordinator:
        (orphan,) = wait_for(lambda: list(cloud.tasks), "a task")
        dead_run = run_of(site, orphan)
        coordinator.kill()

    done = site.cli(*start[1:])

    assert "which an earlier run left behind" in done.err
    assert orphan.stop_asked_at < cloud.tasks[1].created
    assert child_of(site, orphan).state.is_cancelled()
    assert site.finished(dead_run).state.is_crashed()


@pytest.mark.slow
def test_confirm_waits_for_a_yes(site, cloud, job):
    cloud.fates = ["CannotPullContainerError: far enough"]
    for start, ending in [(False, "The plan was declined"), (True, "The ECS task stopped")]:
        run_id = site.start(confirm="true", **job)
        wait_for(lambda: site.api.read_flow_run(run_id).state.is_paused(), "the pause")  # noqa: B023
        assert cloud.tasks == []
        assert "g5.12xlarge" in site.artifacts(run_id)["plan"]
        wait_for(lambda: site.api.resume_flow_run(run_id, {"start": start}).status.value == "ACCEPT", "the form")  # noqa: B023
        assert site.finished(run_id).state.message.startswith(ending)
        assert len(cloud.tasks) == start


def test_plan_prices_the_offers_and_rents_nothing(site, cloud, job):
    done = site.cli("plan", "glue", *params(job | {"gpus": 2}), "--json")

    spot, on_demand = done.json["offers"]
    shape = {"instance": "g5.12xlarge", "gpus": 4, "gpu": "A10G", "vcpus": 48, "memory_mib": 192 * 1024}
    assert on_demand.items() >= (shape | {"spot": False, "price": 6.0, "basis": "rule of thumb"}).items()
    assert on_demand["estimated_dollars"] == pytest.approx(6 * (on_demand["estimated_seconds"] + 1080) / 3600, abs=0.01)
    assert spot["spot"] and spot["price"] < on_demand["price"]
    assert "gpus=2 rents g5.12xlarge, a 4-GPU machine" in done.err
    assert re.search(r"Disk: +about .*\nCheckpoint: +about ", done.err)

    refused = site.cli("plan", "glue", *params(job | {"spot": "never", "max_price": 5}), "--json")
    assert refused.status == 2
    assert json.loads(refused.out)["rejected"]["g5.12xlarge"] == "it costs $6.00 an hour and max_price is 5"
    assert cloud.tasks == []


def test_a_mistake_is_found_before_a_machine_is_rented(site, cloud, job):
    done = site.cli("run", "glue", *params(job | {"max_length": 999}))
    assert done.status == 2
    assert cloud.tasks == []
    assert "reads at most 128 tokens" in done.err


def test_target_check_finds_a_zero_quota(site, cloud):
    def failed(done):
        return {f["check"]: f["message"] for f in json.loads(done.out)["findings"] if f["status"] == "failed"}

    ready = site.cli("target", "check", "--json")
    assert ready.status == 0
    assert failed(ready) == {}

    cloud.quota = 0
    done = site.cli("target", "check", "aws", "--json")
    assert done.status == 1
    assert list(failed(done)) == ["quotas"]
    assert "--quota-code L-DB2E81BA --desired-value 48" in failed(done)["quotas"]
