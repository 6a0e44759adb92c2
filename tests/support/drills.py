"""Fixtures for runs that go through the real server, the stock ECS worker, moto and a real S3 server."""

import itertools
import json
import uuid

import pytest

from prefect_finetune.targets.ecs.stack_template import Choices
from tests.support.aws import Outage, aws
from tests.support.environment import EMULATE_GPUS, STORE
from tests.support.iam import denied
from tests.support.processes import params
from tests.support.samples import make_data
from tests.support.stack import Deployed, role_arn

CAPACITY = [
    {"provider": "big-spot", "instance_type": "g5.12xlarge", "spot": True, "limit": 1},
    {"provider": "big", "instance_type": "g5.12xlarge", "limit": 1},
]
STACK = Choices(name="aws", bucket="tests")
TARGET = {"cluster": STACK.stack, "event_queue": STACK.stack, "log_group": STACK.stack, "capacity": CAPACITY}
TARGET |= {"image": "trainer:1", "task_role_arn": role_arn("JobRole"), "execution_role_arn": role_arn("ExecutionRole")}
TARGET |= {"capacity_seconds": 20, "silence_seconds": 30}
_OPTIONAL = ("iam:GetRole", "iam:SimulatePrincipalPolicy")
"""Without them, `target check` says that it cannot tell."""
_seeds = itertools.count()


@pytest.fixture(scope="module")
def outage(s3_url):
    outage = Outage(s3_url)
    with outage.serving() as outage.url:
        yield outage


@pytest.fixture(scope="module")
def _cloud(tmp_path_factory, outage):
    """The stack's roles must allow every call that the drills have made."""
    with aws(tmp_path_factory.mktemp("aws")) as cloud:
        cloud.make_cluster(STACK.stack, [group["provider"] for group in CAPACITY])
        cloud.task_role = {
            "AWS_ACCESS_KEY_ID": "testkey",
            "AWS_SECRET_ACCESS_KEY": "testsecret",
            "AWS_ENDPOINT_URL": outage.url,
        }
        deployed = Deployed(STACK, Network=cloud.vpc)
        yield cloud
    refused = denied(deployed.policies("ServiceRole"), cloud.needs | outage.needs)
    assert [need for need in refused if need.action not in _OPTIONAL] == []
    assert denied(deployed.policies("JobRole"), outage.needs) == []


@pytest.fixture
def cloud(_cloud):
    """Each drill must leave no task running, and never have had two containers alive."""
    yield _cloud
    left = [task.record["taskArn"] for task in _cloud.tasks if task.alive]
    spans = [(task.container.started, task.container.ended) for task in _cloud.tasks if task.container]
    _cloud.reset()
    assert left == []
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))


@pytest.fixture(scope="module")
def site(tmp_path_factory, _cloud, outage):
    from tests.support.site import Site  # the engine's tests also run where there is no Prefect

    settings = {"AWS_ENDPOINT_URL": _cloud.url, "AWS_ENDPOINT_URL_S3": outage.url, EMULATE_GPUS: "true"}
    site = Site(tmp_path_factory.mktemp("site"), **settings, **{STORE: f"s3://tests/{uuid.uuid4().hex}"})
    with site.up():
        site.add_target("ecs", "aws", **TARGET)
        site.wait_for_worker("finetune-aws")
        yield site


@pytest.fixture(scope="module")
def _rows(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("rows"), train=4000)


@pytest.fixture
def job(_rows, tiny_model):
    """Parameters of work that no other test has done."""
    return {"data": _rows, "model": tiny_model, "gpus": 1, "max_steps": 3, "seed": next(_seeds), "precision": "fp32"}


def provider_of(request):
    return request["capacityProviderStrategy"][0]["capacityProvider"]


def checkpoint_step(site, deployment, values):
    """The newest checkpoint of the work that these parameters give."""
    return site.cli("plan", deployment, *params(values), "--json").json["resumes_from_step"]


def child_of(site, task):
    """The flow run that stands for a task."""
    return site.api.read_flow_run(task.environment["PREFECT__FLOW_RUN_ID"])


def run_of(site, task):
    """The id of its coordinator's flow run."""
    call = child_of(site, task).parent_task_run_id
    return site.api.read_task_run(call).flow_run_id


def attempts_of(site, run_id):
    return json.loads(site.artifacts(run_id)["attempts"])
