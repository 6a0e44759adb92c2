"""The CloudFormation template, and whether its roles allow just what the code does."""

import inspect
import json
import re
from pathlib import Path

import pytest
from cfnlint.api import ManualArgs, lint

from prefect_finetune.blocks import EcsTarget, FinetuneStore
from prefect_finetune.spec.compute import Compute
from prefect_finetune.targets import ecs
from prefect_finetune.targets.ecs import checks
from prefect_finetune.targets.ecs.api import action
from prefect_finetune.targets.ecs.stack_template import MOST_TYPES, TEMPLATE_FILE, Choices, render
from tests.support.offers import SPOT

ZONES = {"g5.12xlarge": ["us-east-1a", "us-east-1c"], "p4d.24xlarge": ["us-east-1b"]}
CHOICES = Choices(
    name="aws",
    limits={"g5.12xlarge": 2, "p4d.24xlarge": 1},
    zones=ZONES,
    bucket="the-store",
    service_image="image:1",
    secrets={"PREFECT_API_KEY": "arn:aws:ssm:us-east-1:123456789012:parameter/finetune-aws/PREFECT_API_KEY"},
)
RESOURCES = render(CHOICES)["Resources"]


def of_type(kind):
    return {name: entry["Properties"] for name, entry in RESOURCES.items() if entry["Type"] == f"AWS::{kind}"}


def allowed(policy):
    return {
        name for entry in RESOURCES[policy]["Properties"]["PolicyDocument"]["Statement"] for name in entry["Action"]
    }


@pytest.mark.parametrize("text", [TEMPLATE_FILE.read_text(), json.dumps(render(CHOICES))], ids=["as kept", "rendered"])
def test_cfn_lint_finds_nothing(text):
    assert lint(text, config=ManualArgs(regions=["us-east-1"])) == []


def test_each_type_scales_from_zero_to_its_limit_on_demand_and_as_spot():
    groups = [
        (
            group["MixedInstancesPolicy"]["LaunchTemplate"]["Overrides"][0]["InstanceType"],
            group["MixedInstancesPolicy"]["InstancesDistribution"]["OnDemandPercentageAboveBaseCapacity"],
            (group["MinSize"], group["MaxSize"]),
            [subnet["Ref"] for subnet in group["VPCZoneIdentifier"]],
        )
        for group in of_type("AutoScaling::AutoScalingGroup").values()
    ]
    assert groups == [
        ("g5.12xlarge", 100, ("0", "2"), ["SubnetA", "SubnetC"]),
        ("g5.12xlarge", 0, ("0", "2"), ["SubnetA", "SubnetC"]),
        ("p4d.24xlarge", 100, ("0", "1"), ["SubnetB"]),
        ("p4d.24xlarge", 0, ("0", "1"), ["SubnetB"]),
    ]
    providers = of_type("ECS::CapacityProvider")
    assert [provider["Name"] for provider in providers.values()] == [group.provider for group in CHOICES.capacity]
    steps = [
        each["AutoScalingGroupProvider"]["ManagedScaling"]["MaximumScalingStepSize"] for each in providers.values()
    ]
    assert steps == [2, 2, 1, 1], "all of a job's nodes start at once"
    assert RESOURCES["Providers"]["Properties"]["CapacityProviders"] == [{"Ref": name} for name in providers]


def test_nothing_reaches_a_machine():
    assert not re.search('(::|")SecurityGroupIngress', json.dumps(RESOURCES))
    machine = RESOURCES["Machine"]["Properties"]["LaunchTemplateData"]
    assert machine["SecurityGroupIds"] == [{"Fn::GetAtt": ["Peers", "GroupId"]}]


def test_the_bucket_is_private_and_kept():
    assert RESOURCES["Bucket"]["DeletionPolicy"] == "Retain"
    assert list(RESOURCES["Bucket"]["Properties"]["PublicAccessBlockConfiguration"].values()) == [True] * 4


def test_the_largest_template_fits_a_request():
    types = [f"g6e.{size}xlarge" for size in range(10, 10 + MOST_TYPES)]
    zones = {name: [f"ap-southeast-2{letter}" for letter in "abcdef"] for name in types}
    largest = CHOICES.model_copy(update={"name": "n" * 24, "limits": dict.fromkeys(types, 99), "zones": zones})
    assert len(json.dumps(render(largest), separators=(",", ":"))) <= 51_200


def test_the_coordinator_policy_is_what_the_coordinator_and_worker_call():
    from prefect_aws.observers import ecs as observer
    from prefect_aws.workers import ecs_worker

    ours = "".join(
        file.read_text()
        for file in Path(ecs.__file__).parent.glob("*.py")
        if file.stem not in ("stack", "image", "regions")
    )
    calls = re.findall(r'aws\.(?:call|items)\(\s*"([\w-]+)",\s*"(\w+)"', ours)
    assert len(calls) == len(re.findall(r"aws\.(?:call|items)\(", ours)), "a call that this test cannot read"
    theirs = inspect.getsource(ecs_worker) + inspect.getsource(observer)
    calls += re.findall(r"\b(ecs|ec2|sqs|logs)_client\.([a-z][a-z_]+)\(", theirs)
    not_needed = {
        "sts:GetCallerIdentity",  # needs no permission
        "ec2:DescribeInstanceTypeOfferings",  # only `aws up`
        *("iam:GetRole", "iam:SimulatePrincipalPolicy"),  # only `target check`, which can do without
        "ec2:DescribeSecurityGroups",  # only `aws down`
        "ecs:DeregisterTaskDefinition",  # an option that jobs leave off
    }
    implied_by_run_task = {"ecs:TagResource", "iam:PassRole"}
    assert allowed("CoordinatorPolicy") == {action(*call) for call in calls} - not_needed | implied_by_run_task


@pytest.mark.parametrize("nodes", [1, 4])
def test_the_coordinator_may_run_the_family_of_any_job(nodes):
    statements = RESOURCES["CoordinatorPolicy"]["Properties"]["PolicyDocument"]["Statement"]
    (resources,) = (each["Resource"] for each in statements if each["Action"] == ["ecs:RunTask"])
    families = [each["Fn::Sub"].partition("/")[2].replace("${AWS::StackName}", CHOICES.stack) for each in resources]
    target = EcsTarget(cluster=CHOICES.stack, image="i", work_pool=CHOICES.stack)
    request = target.request("t", FinetuneStore(), compute=Compute(gpus=1, nodes=nodes), offer=SPOT)
    assert target.job_variables(request, 0, FinetuneStore())["family"] + ":*" in families


def test_target_check_asks_about_no_action_that_a_job_lacks():
    assert {"s3:ListBucket", *checks.STORE_ACTIONS} <= allowed("StorePolicy")
