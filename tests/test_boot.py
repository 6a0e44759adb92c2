"""The stack's user data on a machine that really boots."""

import pytest

from prefect_finetune.targets.ecs.scaling import JOIN_MINUTES
from prefect_finetune.targets.ecs.stack_template import Choices
from tests.support.boot import INSTANCE, Boot
from tests.support.stack import Deployed

pytestmark = [pytest.mark.boot, pytest.mark.slow]

USER_DATA = Deployed(Choices(name="aws", idle_minutes=5)).user_data
LEAVE = (
    "autoscaling terminate-instance-in-auto-scaling-group --region us-east-1 "
    f"--instance-id {INSTANCE} --should-decrement-desired-capacity"
)
BUSY = "An error occurred (ScalingActivityInProgress): Scaling activity is in progress and blocks this action."
WANTS_NONE = (
    "An error occurred (ValidationError): Currently, desiredSize equals minSize (0). "
    "Terminating instance without replacement will violate group's min size constraint."
)


def test_a_g5_xlarge_joins_with_docker_on_its_nvme_disk_and_ends_itself_once_idle(tmp_path):
    boot = Boot(tmp_path, USER_DATA, storage_gb=[250], task="PULLED:7 RUNNING:7")

    assert boot.said("agent") == ["joined finetune-aws", "PULLED", "RUNNING", "STOPPED"]
    assert boot.said("docker")[-1] == "AWS0 has agent-image"
    assert boot.said("aws") == [LEAVE]
    (stopped,), (left,) = boot.minutes("agent: STOPPED"), boot.minutes("aws")
    assert 5 <= left - stopped < 6.5


def test_a_machine_that_never_joins_shuts_down_only_once_its_group_wants_no_other(tmp_path):
    boot = Boot(tmp_path, USER_DATA, storage_gb=[125, 125], joins=False, aws_refusals=[BUSY, WANTS_NONE])

    assert boot.said("docker")[-1] == "AWS0 AWS1 has agent-image"
    assert boot.said("aws") == [LEAVE, LEAVE]
    assert JOIN_MINUTES + 2 < boot.minutes("aws")[0] < JOIN_MINUTES + 5


def test_storage_that_is_smaller_than_the_disk_is_left_alone_and_a_long_job_keeps_its_machine(tmp_path):
    boot = Boot(tmp_path, USER_DATA, storage_gb=[125], task="PULLED:17 RUNNING:50")

    assert boot.said("docker") == ["vol0 has agent-image"]
    assert boot.minutes("aws")[0] > boot.minutes("agent: STOPPED")[0]


def test_a_task_that_never_starts_keeps_no_machine_even_if_aws_is_out_of_reach(tmp_path):
    boot = Boot(tmp_path, USER_DATA, task="PULLED:600", aws_refusals=["Could not connect."] * 99)

    assert boot.said("agent") == ["joined finetune-aws", "PULLED"]
    assert boot.said("docker") == ["vol0 has agent-image"]
    assert boot.said("aws") == [LEAVE] * 10
    assert 45 <= boot.minutes("aws")[0] < 47
