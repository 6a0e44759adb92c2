"""What each role may do, by an IAM simulator. The ECS drills put every call that they make to it too."""

import boto3
import pytest

from prefect_finetune.lineage.garbage import Ages, collect
from prefect_finetune.store import open_store
from prefect_finetune.store.access import AwsAccess
from prefect_finetune.targets.ecs.stack_template import Choices
from prefect_finetune.targets.sky.keys import policy
from tests.support.aws import Outage
from tests.support.iam import Need, denied
from tests.support.stack import Deployed, arn, role_arn

STACK = Deployed(Choices(name="aws", bucket="tests"))
OTHER_BUCKET = "arn:aws:s3:::tests-other"


def test_a_job_may_do_all_that_the_store_and_gc_do(s3_store, s3_url, tmp_path):
    (tmp_path / "large").write_bytes(bytes(9 * 2**20))
    key = f"{s3_store.removeprefix('s3://tests/')}/models/a/large"
    boto3.client("s3").create_multipart_upload(Bucket="tests", Key=key)
    with (front := Outage(s3_url)).serving() as url:
        store = open_store(s3_store, AwsAccess(client={"endpoint_url": url}))
        with store.backend.lock("key", pytest.fail):
            artifact = store.publish("model", {"large": tmp_path / "large"}, {})
        store.fetch(store.load(artifact.path), tmp_path / "out")
        of_a_run = set(front.needs)
        collect(store, Ages(-60, None))

    (document,) = STACK.policies("JobRole")
    assert denied([document], front.needs) == []
    assert {need.action for need in front.needs} == {name for each in document["Statement"] for name in each["Action"]}
    assert denied([policy(s3_store)], of_a_run) == [], "the keys of a machine on another cloud"


@pytest.mark.parametrize(
    ("role", "needs"),
    [
        (
            "JobRole",
            [
                Need("s3:ListBucket", OTHER_BUCKET),
                *(Need(f"s3:{verb}Object", f"{OTHER_BUCKET}/models/a") for verb in ("Get", "Put", "Delete")),
                Need("s3:DeleteBucket", "arn:aws:s3:::tests"),
                Need("ssm:GetParameters", arn("ssm", "parameter/finetune-aws/PREFECT_API_KEY")),
            ],
        ),
        (
            "ServiceRole",
            [
                Need("s3:GetObject", f"{OTHER_BUCKET}/models/a"),
                Need("ecs:StopTask", arn("ecs", "task/other/a"), (("ecs:cluster", arn("ecs", "cluster/other")),)),
                Need("iam:PassRole", role_arn("Admin"), (("iam:PassedToService", "ecs-tasks.amazonaws.com"),)),
                Need(
                    "ec2:AuthorizeSecurityGroupIngress",
                    arn("ec2", "security-group/peers"),
                    (("ec2:Vpc", arn("ec2", "vpc/vpc-1")), ("aws:ResourceTag/aws:cloudformation:stack-name", "a")),
                ),
            ],
        ),
        ("ExecutionRole", [Need("ssm:GetParameters", arn("ssm", "parameter/finetune-other/PREFECT_API_KEY"))]),
    ],
)
def test_what_is_not_a_roles_own_is_denied(role, needs):
    assert denied(STACK.policies(role), needs) == sorted(needs)


def test_a_machine_may_end_those_of_its_own_stack_alone():
    def ending(stack):
        group = arn("autoscaling", "autoScalingGroup:1:autoScalingGroupName/any")
        tag = (("autoscaling:ResourceTag/prefect-finetune", stack),)
        return Need("autoscaling:TerminateInstanceInAutoScalingGroup", group, tag)

    other = ending("finetune-other")
    assert denied(STACK.policies("MachineRole"), [ending("finetune-aws"), other]) == [other]


def test_ecs_may_pull_a_jobs_image_write_its_log_and_read_its_secrets():
    repository, stream = arn("ecr", "repository/finetune-aws"), arn("logs", "log-group:finetune-aws:log-stream:job/a")
    needs = [
        Need("ecr:GetAuthorizationToken"),
        *(Need(f"ecr:{name}", repository) for name in ("BatchGetImage", "GetDownloadUrlForLayer")),
        *(Need(f"logs:{name}", stream) for name in ("CreateLogStream", "PutLogEvents")),
        Need("ssm:GetParameters", arn("ssm", "parameter/finetune-aws/PREFECT_API_KEY")),
    ]
    assert denied(STACK.policies("ExecutionRole"), needs) == []
