"""Fixtures for runs that go through the real server, the stock ECS worker, moto and a real S3 server."""

import itertools
import json
import uuid

import pytest

from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.targets.ecs.stack_template import Choices
from prefect_finetune.work import WORK
from tests.support.aws import Outage, aws
from tests.support.environment import EMULATE_GPUS, STORE
from tests.support.iam import denied
from tests.support.processes import wait_for
from tests.support.samples import make_data
from tests.support.stack import Deployed, role_arn

CAPACITY = [
    {"provider": "big-spot", "instance_type": "g5.12xlarge", "spot": True, "limit": 1},
    {"provider": "big", "instance_type": "g5.12xlarge", "limit": 1},
]
STACK = Choices(name="aws", bucket="tests")
TARGET = {"cluster": STACK.stack, "event_queue": STACK.stack, "log_group": STACK.stack, "capacity": CAPACITY}
TARGET |= {"image": "trainer:1", "task_role_arn": role_arn("JobRole"), "execution_role_arn": role_arn("ExecutionRole")}
TARGET |= {"capacity_seconds": 20, "silence_seconds": 30, "store_only": True}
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


def checkpoint_step(site, order):
    """The newest checkpoint of a job's work."""
    return Checkpoints(site.store, WORK.validate_python(order).own_key).newest_step()


def child_of(site, task):
    return site.api.read_flow_run(task.environment["PREFECT__FLOW_RUN_ID"])


def log_of(site, task):
    return site.logs(task.environment["PREFECT__FLOW_RUN_ID"])


def training_task(site, cloud, index=0, text="fine-tune: step"):
    """Wait until a task has taken its first step."""
    task = wait_for(lambda: cloud.tasks[index:], "a task")[0]
    wait_for(lambda: task.container and (task.container.ended or text in log_of(site, task)), "a step")
    assert task.alive, task.container.output + log_of(site, task)
    return task


def attempts_of(site, run_id):
    return json.loads(site.artifacts(run_id)["attempts"])
