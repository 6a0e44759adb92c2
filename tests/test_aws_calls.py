"""What is asked of AWS and made of its answers. botocore's Stubber holds both to AWS's own API models."""

import json
import re
from ast import literal_eval
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest
from botocore.stub import ANY, Stubber
from prefect.settings import PREFECT_CLIENT_CUSTOM_HEADERS, temporary_settings

from prefect_finetune import __version__
from prefect_finetune.blocks import EcsTarget, FinetuneStore
from prefect_finetune.cli.aws.options import api_secrets
from prefect_finetune.errors import NoCapacity, TargetError
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.outcome import Tracking
from prefect_finetune.store import open_store
from prefect_finetune.store.access import AwsAccess
from prefect_finetune.targets.base import finding
from prefect_finetune.targets.ecs import checks, network
from prefect_finetune.targets.ecs.api import Aws
from prefect_finetune.targets.ecs.capacity import Capacity, quota_of, require_room, scaling_offers
from prefect_finetune.targets.ecs.catalog import Catalog, quota_code
from prefect_finetune.targets.ecs.scaling import Scaling
from prefect_finetune.targets.ecs.stack import Stack
from prefect_finetune.targets.ecs.stack_template import Choices
from prefect_finetune.targets.ecs.task import OUR_REASON, EcsTask
from tests.support.aws import price_list_entry
from tests.support.environment import ROOT
from tests.support.http import Handler, serving
from tests.support.offers import SPOT

REPOSITORY = "123456789012.dkr.ecr.us-east-1.amazonaws.com/jobs"
ROLE = "arn:aws:iam::123456789012:role/team/launcher"
CLUSTER = "arn:aws:ecs:us-east-1:123456789012:cluster/gpus"
SHAPE = {
    "ProcessorInfo": {"SupportedArchitectures": ["x86_64"]},
    "VCpuInfo": {"DefaultVCpus": 48},
    "MemoryInfo": {"SizeInMiB": 196608},
    "GpuInfo": {"Gpus": [{"Name": "A10G", "Manufacturer": "NVIDIA", "Count": 4, "MemoryInfo": {"SizeInMiB": 22888}}]},
}


class Stubbed(Aws):
    """Nothing leaves the process: a call that was not expected fails."""

    def __init__(self):
        super().__init__(AwsAccess(config={"ignore_configured_endpoint_urls": True}))
        self.stubs = {}

    def client(self, service):
        client = super().client(service)
        if service not in self.stubs:
            self.stubs[service] = Stubber(client)
            self.stubs[service].activate()
        return client

    def answers(self, service, operation, response, expected=None):
        self.client(service)
        self.stubs[service].add_response(operation, response, expected)

    def refuses(self, service, operation, code):
        self.client(service)
        self.stubs[service].add_client_error(operation, code)


@pytest.fixture
def aws():
    aws = Stubbed()
    yield aws
    for stub in aws.stubs.values():
        stub.assert_no_pending_responses()


@pytest.fixture
def catalog(aws, tmp_path):
    aws.answers("ec2", "describe_instance_types", {"InstanceTypes": [SHAPE]}, {"InstanceTypes": ["g5.12xlarge"]})
    catalog = Catalog(aws, open_store(str(tmp_path)))
    catalog.shape("g5.12xlarge")
    return catalog


def spot_price(zone, dollars, hour):
    return {"AvailabilityZone": zone, "SpotPrice": dollars, "Timestamp": datetime(2026, 1, 1, hour, tzinfo=UTC)}


def test_the_on_demand_price_is_paged_and_kept_for_a_day(aws, catalog, monkeypatch):
    aws.answers("pricing", "get_products", {"PriceList": [price_list_entry("g5.12xlarge", 0)], "NextToken": "more"})
    second_page = {"ServiceCode": "AmazonEC2", "Filters": ANY, "NextToken": "more"}
    aws.answers("pricing", "get_products", {"PriceList": [price_list_entry("g5.12xlarge", 5.5)]}, second_page)
    offer = catalog.offer("g5.12xlarge", False, [])
    assert offer.price == 5.5
    assert offer.gpus == 4
    assert offer.gpu == "A10G"
    assert offer.gpu_memory_mib == 22888
    assert Catalog(aws, catalog.store).offer("g5.12xlarge", False, []) == offer

    tomorrow = datetime.now(UTC).timestamp() + 86401
    monkeypatch.setattr("prefect_finetune.targets.ecs.catalog.time.time", lambda: tomorrow)
    aws.refuses("pricing", "get_products", "AccessDeniedException")
    stale = catalog.offer("g5.12xlarge", False, [])
    assert stale.price is None
    assert "Allow pricing:GetProducts" in stale.unpriced_because


def test_the_spot_price_is_the_newest_of_the_dearest_zone_in_use(aws, catalog):
    first = [spot_price("us-east-1a", "2.0", 9), spot_price("us-east-1f", "7.0", 9)]
    aws.answers("ec2", "describe_spot_price_history", {"SpotPriceHistory": first, "NextToken": "more"})
    second = [spot_price("us-east-1b", "2.5", 8), spot_price("us-east-1a", "3.0", 1)]
    aws.answers("ec2", "describe_spot_price_history", {"SpotPriceHistory": second})
    assert catalog.offer("g5.12xlarge", True, ["us-east-1a", "us-east-1b"]).price == 2.5
    assert catalog.offer("g5.12xlarge", True, ["us-east-1c"]).price is None


def test_throttling_is_waited_out(monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
    answers = [({"__type": "ThrottlingException"}, 400)] * 6 + [({"PriceList": ["{}"]},)]

    class Busy(Handler):
        def answer(self):
            self.body()
            self.reply(*answers.pop(0))

    with serving(Busy) as url:
        aws = Aws(AwsAccess(client={"endpoint_url": url}))
        assert aws.items("pricing", "get_products", "PriceList", ServiceCode="AmazonEC2") == ["{}"]


@pytest.mark.parametrize(
    ("instance", "on_demand", "spot"),
    [
        ("g6e.xlarge", "L-DB2E81BA", "L-3819A6DF"),
        ("p4d.24xlarge", "L-417A185B", "L-7212CCBC"),
        ("p5.48xlarge", "L-417A185B", "L-C4BD4855"),
        ("m7i.large", "L-1216C47A", "L-34B43A08"),
        ("inf2.xlarge", None, None),
    ],
)
def test_quota_codes(instance, on_demand, spot):
    assert quota_code(instance, False) == on_demand
    assert quota_code(instance, True) == spot


@pytest.mark.parametrize(
    ("machines", "room"),
    [
        ([("spot", 1)], True),
        ([("spot", 1), ("spot", 0)], True),  # an idle machine is on its way out
        ([("spot", 1), ("spot", 1)], False),
        ([("spot", 1), ("plain", 1)], False),
        ([("spot", 1), ("plain", 0)], True),
        ([("plain", 1), ("plain", 1)], True),  # its own group's size makes the task wait
    ],
)
def test_a_types_limit_holds_across_spot_and_on_demand(aws, machines, room):
    capacity = [Capacity(provider=name, instance_type="g5.xlarge", limit=2) for name in ("plain", "spot")]
    aws.answers("ecs", "list_container_instances", {"containerInstanceArns": ["arn"] * len(machines)})
    listed = [{"capacityProviderName": p, "runningTasksCount": n, "pendingTasksCount": 0} for p, n in machines]
    aws.answers("ecs", "describe_container_instances", {"containerInstances": listed})
    try:
        require_room(aws, "gpus", capacity, "plain")
    except NoCapacity:
        assert not room
    else:
        assert room


def test_a_task_is_stopped_even_if_its_worker_never_recorded_it(aws):
    aws.answers("ecs", "list_tasks", {"taskArns": ["one", "two"]}, {"cluster": "gpus", "startedBy": "token"})
    aws.answers(
        "ecs", "describe_tasks", {"tasks": [{"taskArn": a, "desiredStatus": "RUNNING"} for a in ("one", "two")]}
    )
    for arn in ("one", "two"):
        aws.answers("ecs", "stop_task", {}, {"cluster": "gpus", "task": arn, "reason": OUR_REASON})
    EcsTask(aws, "gpus", "token").stop(Mock(infrastructure_pid=None))


def test_a_task_that_ecs_does_not_know_yet_is_not_lost(aws):
    machines, unknown = EcsTask(aws, "gpus", "token"), {"tasks": [], "failures": [{"reason": "MISSING"}]}
    aws.answers("ecs", "list_tasks", {"taskArns": []})
    for answer in (unknown, {"tasks": [{"lastStatus": "PENDING"}]}, unknown):
        aws.answers("ecs", "describe_tasks", answer)
    assert machines.status(Mock(infrastructure_pid="gpus::arn")) is None
    assert [machines.status(Mock(infrastructure_pid="gpus::arn")).state for _ in range(2)] == ["placed", "stopped"]


def outcome(check, *arguments):
    found = finding("", lambda: str(check(*arguments)))
    return f"{found.status}: {found.message}"


def test_missing_credentials(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert outcome(checks.identity, Aws(AwsAccess())).startswith("failed: There are no AWS credentials here.")


def test_the_image_check(aws):
    aws.refuses("ecr", "describe_images", "ImageNotFoundException")
    assert outcome(checks.image, aws, f"{REPOSITORY}:v1").startswith(f"failed: There is no image {REPOSITORY}:v1.")
    older = outcome(checks.image, aws, f"{REPOSITORY}:0.0.1-0123456789ab")
    assert older.startswith(f"failed: The image has prefect-finetune 0.0.1 and this is {__version__}.")
    assert outcome(checks.image, aws, "team/trainer:1").startswith("unknown:")


def test_a_run_that_could_not_stop_its_task_is_refused(aws):
    for code, expected in [("InvalidParameterException", "ok:"), ("AccessDeniedException", "Allow ecs:StopTask")]:
        aws.answers("ecs", "list_tasks", {"taskArns": []})
        aws.answers("ecs", "describe_tasks", {"tasks": []})
        aws.refuses("ecs", "stop_task", code)
        assert expected in outcome(checks.supervision, aws, "gpus")


def test_missing_permissions_are_named(aws):
    aws.answers("sts", "get_caller_identity", {"Arn": "arn:aws:sts::123456789012:assumed-role/launcher/session"})
    aws.answers("ecs", "describe_clusters", {"clusters": [{"status": "ACTIVE", "clusterArn": CLUSTER}]})
    role = {"Path": "/team/", "RoleName": "launcher", "RoleId": "A" * 16, "Arn": ROLE, "CreateDate": datetime.now(UTC)}
    aws.answers("iam", "get_role", {"Role": role}, {"RoleName": "launcher"})
    asked = {"PolicySourceArn": ROLE, "ActionNames": ANY, "ResourceArns": ANY, "ContextEntries": ANY}
    for action in ("ecs:RegisterTaskDefinition", "ecs:RunTask", "ecs:RunTask", "ecs:TagResource", "iam:PassRole"):
        result = {"EvalActionName": action, "EvalDecision": "implicitDeny" if "iam" in action else "allowed"}
        aws.answers("iam", "simulate_principal_policy", {"EvaluationResults": [result]}, asked)
    found = outcome(checks.launching, aws, "gpus", ["jobs", "jobs-nodes"], ["arn:aws:iam::123456789012:role/job"])
    assert found.startswith(f"failed: {ROLE} is not allowed iam:PassRole on arn:aws:iam::123456789012:role/job.")

    aws.refuses("iam", "simulate_principal_policy", "AccessDenied")
    assert outcome(checks.job_role, aws, ROLE, "s3://bucket").startswith("unknown:")


@pytest.mark.parametrize(
    ("url", "has_password", "expected"),
    [
        ("http://127.0.0.1:4200/api", False, "failed: The service cannot reach the Prefect API"),
        ("http://localhost:4200/api", False, "failed: The service cannot reach the Prefect API"),
        (None, False, "failed: The service cannot reach the Prefect API"),
        ("http://192.168.1.5:4200/api", False, "failed: .* is a private address"),
        ("https://laptop.tail1.ts.net/api", True, "failed: .* is a private address"),
        ("http://prefect.example.com/api", False, "failed: .* has neither a password nor https"),
        ("http://prefect.example.com/api", True, "warning: .* has no https"),
        ("https://prefect.example.com/api", False, "warning: .* has no password"),
        ("https://prefect.example.com/api", True, "ok:"),
    ],
)
def test_the_api_from_the_service(aws, url, has_password, expected):
    assert re.match(expected, outcome(checks.api_from_the_service, aws, url, has_password))


@pytest.mark.parametrize(
    ("uri", "access", "expected"),
    [
        ("/data/store", {}, "cannot see the folder /data/store"),
        ("s3://bucket", {"session": {"profile_name": "mine"}}, 'name the profile "mine"'),
        ("s3://bucket", {"session": {"aws_access_key_id": "a", "aws_secret_access_key": "b"}}, "never sent to a task"),
        ("s3://bucket", {"client": {"endpoint_url": "http://127.0.0.1:9"}}, "cannot reach S3 on this machine"),
    ],
)
def test_the_store_from_a_container(aws, uri, access, expected):
    with pytest.raises(TargetError, match=expected):
        checks.store_from_a_task(aws, uri, AwsAccess(**access))


def test_secrets_travel_as_references():
    with pytest.raises(ValueError, match="HF_TOKEN looks secret"):
        EcsTarget(cluster="gpus", image="i", env={"HF_TOKEN": "hf_x"})
    secrets = {"WANDB_API_KEY": "arn:wandb", "PREFECT_API_KEY": "arn:key"}
    target = EcsTarget(cluster="gpus", image="i", work_pool="p", secrets=secrets)
    request = target.request("token", FinetuneStore(), compute=Compute(gpus=1), offer=SPOT)
    variables = json.loads(json.dumps(target.job_variables(request, 0, FinetuneStore())))
    assert variables["secrets"] == [{"name": "WANDB_API_KEY", "valueFrom": "arn:wandb"}]
    for name in (*secrets, "PREFECT_API_URL", "PREFECT_API_AUTH_STRING", "PREFECT_CLIENT_CUSTOM_HEADERS"):
        assert variables["env"][name] is None
    with temporary_settings({PREFECT_CLIENT_CUSTOM_HEADERS: {"X-Key": "k"}}):
        assert api_secrets() == {"PREFECT_CLIENT_CUSTOM_HEADERS": '{"X-Key": "k"}'}


def test_a_tracker_that_could_not_start_is_refused_before_renting():
    target = EcsTarget(cluster="gpus", image=f"{REPOSITORY}:1.0-0123456789ab", vpc_id="vpc-1")

    def fit(tracker, nodes=1, **fields):
        execution = Execution(compute=Compute(gpus=1, nodes=nodes), tracking=Tracking(track=[tracker]))
        return outcome(target.model_copy(update=fields).require_fit, execution)

    assert fit("wandb").startswith("failed: track: wandb needs WANDB_API_KEY in the target's secrets")
    assert fit("mlflow", 2).startswith("failed: track: a job of several nodes reaches only S3")
    assert fit("tensorboard", 2) == "ok: None"
    assert fit("wandb", secrets={"WANDB_API_KEY": "arn"}) == "ok: None"
    extras = re.search(r"optional-dependencies'\].get, (\[.*\])", (ROOT / "Dockerfile").read_text())[1]
    assert {"mlflow", "tensorboard", "wandb"} < set(literal_eval(extras))


def test_the_quota_that_is_advised_covers_the_limits(aws, catalog):
    capacity = [Capacity(provider="a", instance_type="g5.12xlarge", limit=4)]
    for value, machines in [(0, 0), (100, 2)]:
        aws.answers("service-quotas", "get_service_quota", {"Quota": {"QuotaName": "G", "Value": value}})
        count, advice = quota_of(catalog, capacity[0], capacity)
        assert count == machines
        assert advice.endswith("--desired-value 192`")


def test_only_a_type_with_no_quota_at_all_fails_the_check(aws):
    capacity = [Capacity(provider="a", instance_type="g5.12xlarge", limit=1, spot=spot) for spot in (False, True)]
    for values, status in [((48, 48), "ok"), ((48, 0), "warning"), ((0, 48), "warning"), ((0, 0), "failed")]:
        for value in values:
            for _ in range(2):
                aws.answers("ec2", "describe_instance_types", {"InstanceTypes": [SHAPE]})
            aws.answers("service-quotas", "get_service_quota", {"Quota": {"QuotaName": "G", "Value": value}})
        assert outcome(checks.quotas, aws, capacity).startswith(status)


def minutes_ago(minutes):
    return datetime.now(UTC) - timedelta(minutes=minutes)


def activity(code, minutes):
    fields = {"ActivityId": "1", "AutoScalingGroupName": "gpus", "Cause": "Alarm.", "StatusMessage": "No quota."}
    return fields | {"StatusCode": code, "StartTime": minutes_ago(minutes)}


def scaling_status(aws, waited=5, machines=(), members=(), activities=None):
    """`machines` are the ages of i-0, i-1 and so on, and `members` the status and tasks of those that have joined.

    `activities` are the status and age of each attempt to start one.
    """
    group = {"autoScalingGroupArn": "arn:aws:autoscaling:::autoScalingGroup:1:autoScalingGroupName/gpus"}
    aws.answers("ecs", "describe_capacity_providers", {"capacityProviders": [{"autoScalingGroupProvider": group}]})
    started = [{"InstanceId": f"i-{n}", "LaunchTime": minutes_ago(age)} for n, age in enumerate(machines)]
    aws.answers("ec2", "describe_instances", {"Reservations": [{"Instances": started}]})
    for status in ("ACTIVE", "DRAINING"):
        arns = ["arn" for own, _ in members if own == status]
        aws.answers("ecs", "list_container_instances", {"containerInstanceArns": arns})
    if members:
        joined = [
            {"ec2InstanceId": f"i-{n}", "status": status, "runningTasksCount": tasks, "pendingTasksCount": 0}
            for n, (status, tasks) in enumerate(members)
        ]
        aws.answers("ecs", "describe_container_instances", {"containerInstances": joined})
    if activities is not None:
        aws.answers("autoscaling", "describe_scaling_activities", {"Activities": [activity(*a) for a in activities]})
    return Scaling(aws, "gpus", "provider", minutes_ago(waited)).status()


@pytest.mark.parametrize(
    ("situation", "error", "is_coming"),
    [
        ({"activities": [("Failed", 1)]}, "NoCapacity", False),
        ({"activities": [("Failed", 9)]}, None, False),  # before the task came
        ({"activities": [("Failed", 1), ("PreInService", 1)]}, None, False),
        ({"activities": [("Successful", 1), ("Failed", 2)]}, None, False),
        ({"machines": [2]}, None, True),  # whatever became of the second that ECS asked for
        ({"machines": [4], "members": [("ACTIVE", 0)]}, None, False),
        ({"machines": [4], "members": [("ACTIVE", 1)], "activities": [("Failed", 1)]}, "NoCapacity", False),
        ({"machines": [50], "members": [("DRAINING", 0)], "waited": 20, "activities": []}, None, False),
        ({"machines": [14]}, None, True),  # it was broken before the task came, and is about to end itself
        ({"machines": [14, 2], "waited": 20}, None, True),
        ({"machines": [13], "waited": 14}, "TargetError", False),
    ],
)
def test_a_task_waits_for_as_long_as_a_machine_is_on_its_way(aws, monkeypatch, situation, error, is_coming):
    monkeypatch.setattr("prefect_finetune.targets.ecs.scaling._OTHER_ZONES_SECONDS", 0)
    status = scaling_status(aws, **situation)
    assert (status.error and status.error.name) == error
    assert status.machine_is_coming == is_coming


def test_a_machine_that_never_joins_is_named(aws):
    error = scaling_status(aws, waited=14, machines=[13]).error
    assert str(error).startswith("The machine i-0 has started, and has not joined the cluster gpus in 12 minutes.")


@pytest.mark.parametrize("code", [None, "RulesPerSecurityGroupLimitExceeded"])
def test_a_new_security_group_is_waited_for_and_is_not_left_behind(aws, monkeypatch, code):
    monkeypatch.setattr(network.time, "sleep", lambda _: None)
    aws.answers("ec2", "describe_subnets", {"Subnets": [{"SubnetId": "subnet-1"}]})
    aws.answers("ec2", "create_security_group", {"GroupId": "sg-1"})
    for refusal in filter(None, ["InvalidGroup.NotFound", "InvalidGroup.NotFound", code]):
        aws.refuses("ec2", "authorize_security_group_ingress", refusal)
    aws.answers("ec2", "delete_security_group" if code else "authorize_security_group_ingress", {})
    assert outcome(network.create_group, aws, "vpc-1", "token").startswith("failed" if code else "ok")


@pytest.mark.parametrize(("disk_gib", "local_gb", "free_gib"), [(200, 3800, 3509), (200, 125, 170), (None, 3800, None)])
def test_a_job_gets_the_instance_storage_where_that_is_larger(aws, tmp_path, disk_gib, local_gb, free_gib):
    shape = SHAPE | {"InstanceStorageInfo": {"TotalSizeInGB": local_gb, "NvmeSupport": "required"}}
    aws.refuses("pricing", "get_products", "AccessDeniedException")
    aws.answers("ec2", "describe_instance_types", {"InstanceTypes": [shape]})
    aws.refuses("service-quotas", "get_service_quota", "AccessDeniedException")
    group = Capacity(provider="a", instance_type="g5.12xlarge", limit=1, disk_gib=disk_gib, idle_minutes=5)
    (offer,) = scaling_offers(Catalog(aws, open_store(str(tmp_path))), [group])
    assert (offer.disk_mib and offer.disk_mib // 1024) == free_gib
    assert offer.idle_seconds == 8 * 60


def test_a_failed_stack_change_names_its_first_cause(aws):
    now = datetime.now(UTC)

    def describes(status):
        stack = {"StackId": "id", "StackName": "finetune-aws", "CreationTime": now, "StackStatus": status}
        aws.answers("cloudformation", "describe_stacks", {"Stacks": [stack]})

    def event(resource, status, reason):
        own = {"LogicalResourceId": resource, "ResourceStatus": status, "ResourceStatusReason": reason}
        return {"StackId": "id", "EventId": "1", "StackName": "finetune-aws", "Timestamp": now} | own

    describes("CREATE_COMPLETE")
    aws.answers("cloudformation", "update_stack", {"StackId": "id"})
    describes("UPDATE_ROLLBACK_IN_PROGRESS")
    describes("UPDATE_ROLLBACK_COMPLETE")  # to the waiter
    describes("UPDATE_ROLLBACK_COMPLETE")
    events = [
        event("Logs", "UPDATE_FAILED", "Resource update cancelled"),
        event("Network", "UPDATE_FAILED", "The maximum number of VPCs has been reached."),
        event("finetune-aws", "UPDATE_IN_PROGRESS", "User Initiated"),
        event("Bucket", "CREATE_FAILED", "An older failure."),
    ]
    aws.answers("cloudformation", "describe_stack_events", {"StackEvents": events})
    with pytest.raises(TargetError, match=r"is UPDATE_ROLLBACK_COMPLETE. Network: The maximum number of VPCs"):
        Stack(aws, "aws", print).deploy(Choices(name="aws"))
