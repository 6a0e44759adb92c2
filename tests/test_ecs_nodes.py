"""Jobs of several ECS tasks."""

from collections import Counter

import pytest
from prefect.states import Cancelling

from tests.support.contract import TargetContract, flashcards, log_of_attempt, own_work, wait_for_steps
from tests.support.drills import CAPACITY, attempts_of
from tests.support.processes import wait_for

pytestmark = [pytest.mark.ecs, pytest.mark.xdist_group("ecs nodes")]


@pytest.fixture(scope="module")
def target(site, _cloud):
    site.add_target("ecs", "aws", capacity=[group | {"limit": 2} for group in CAPACITY], vpc_id=_cloud.vpc)
    return {"target": "aws", "nodes": 2, "gpus": 1}


@pytest.fixture
def assert_idle(_cloud):
    def check():
        wait_for(lambda: not any(task.alive for task in _cloud.tasks), "the tasks' end", 30)
        groups = [
            task.request["networkConfiguration"]["awsvpcConfiguration"]["securityGroups"] for task in _cloud.tasks
        ]
        assert set(Counter(group for (group,) in groups).values()) == {2}, "each job's two nodes have their own"
        wait_for(
            lambda: "finetune-job-" not in str(_cloud.client("ec2").describe_security_groups()), "their removal", 30
        )

    yield check
    _cloud.reset()


class TestEcs(TargetContract):
    backends = ("ecs",)


@pytest.mark.slow
@pytest.mark.parametrize("isolated", [True, False])
def test_all_nodes_stop_when_one_has_no_machine_or_dies(site, _cloud, target, tmp_path, tiny_lm, isolated):
    _cloud.reset()
    site.add_target("ecs", "aws", vpc_id=_cloud.vpc if isolated else None)
    _cloud.fates = ["run", "provisioning"]
    work = own_work(flashcards(tmp_path), tiny_lm, max_steps=10**6, checkpoint_seconds=0.5)
    run_id = site.start("finetune/instruct", **work | target)
    wait_for_steps(site, run_id, attempt=1, text="Saved a checkpoint")
    assert [task.alive for task in _cloud.tasks] == [False, False, True, True]
    definition = _cloud.client("ecs").describe_task_definition(taskDefinition=_cloud.tasks[2].request["taskDefinition"])
    assert definition["taskDefinition"]["networkMode"] == ("awsvpc" if isolated else "host")

    (second,) = (task for task in _cloud.tasks[2:] if task.request["startedBy"].endswith("-1"))
    second.container.kill()

    wait_for_steps(site, run_id, attempt=2)
    assert [task.alive for task in _cloud.tasks] == [False] * 4 + [True] * 2
    assert "Resuming from the checkpoint" in log_of_attempt(site, run_id, 2)
    site.api.set_flow_run_state(run_id, Cancelling())
    assert site.finished(run_id).state.is_cancelled()
    assert [row["ended"] for row in attempts_of(site, run_id)][:2] == ["NoCapacity", "MachineLost"]
    wait_for(lambda: not any(task.alive for task in _cloud.tasks), "the tasks' end", 30)
