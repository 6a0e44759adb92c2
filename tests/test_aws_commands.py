"""`aws up`, `status` and `down`, on moto and a stand-in for the Docker engine."""

import json
from base64 import b64encode
from unittest.mock import Mock

import pytest
import yaml
from cfnlint.api import ManualArgs, lint
from prefect.client.orchestration import SyncPrefectClient
from prefect.states import Running

from prefect_finetune import __version__
from prefect_finetune.blocks import EcsTarget, FinetuneStore
from prefect_finetune.errors import TargetError
from prefect_finetune.spec.compute import Compute
from prefect_finetune.targets.ecs import image
from tests.support.aws import aws
from tests.support.docker import Engine
from tests.support.environment import EMULATE_GPUS, STORE
from tests.support.http import Handler, serving
from tests.support.processes import cli, params
from tests.support.site import Site

pytestmark = pytest.mark.xdist_group("aws commands")
PASSWORD = "team:correct-horse"
BUCKET = "finetune-aws-123456789012-us-east-1"


def test_a_dry_run_prints_a_valid_template_even_without_aws():
    done = cli("aws", "up", "--dry-run", "--limit", "g5.12xlarge=2")
    assert done.status == 0
    assert lint(done.out, config=ManualArgs(regions=["us-east-1"])) == []
    assert yaml.safe_load(done.out)["Resources"]["GroupG512XlargeSpot"]["Properties"]["MaxSize"] == "2"
    assert "placeholders" in done.err


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    with aws(tmp_path_factory.mktemp("aws")) as cloud:
        yield cloud


@pytest.fixture
def engine(tmp_path, account):
    def register(repository, tag):
        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "layers": [],
        }
        name = repository.partition("/")[2]
        account.client("ecr").put_image(repositoryName=name, imageTag=tag, imageManifest=json.dumps(manifest))

    engine = Engine(tmp_path)
    engine.on_push = register
    with engine.serving() as url:
        engine.host = url.replace("http", "tcp")
        yield engine


@pytest.mark.ecs
@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--limit", "g5.13xlarge=1"], 2, "--limit: AWS offers no g5.13xlarge in us-east-1"),
        (["--limit", "g5g.xlarge=1"], 2, "--limit: g5g.xlarge cannot be used: its processor is not x86-64"),
        (["--limit", "g5.xlarge"], 2, '--limit: "g5.xlarge" is not a limit'),
        (
            ["--limit", "p3dn.24xlarge=1"],
            2,
            "--limit: p3dn.24xlarge cannot be used: the image's build of torch does not",
        ),
        (["--service"], 2, "The service cannot reach the Prefect API on this machine"),
        (["--api-url", "http://192.168.1.5/api"], 2, "http://192.168.1.5/api is a private address"),
        ([], 1, "Building the image needs a Docker engine"),
    ],
)
def test_up_refuses_before_it_creates_anything(account, options, status, message):
    done = cli("aws", "up", "--name", "refused", *options, AWS_ENDPOINT_URL=account.url)
    assert done.status == status, done.err
    assert done.err.startswith(f"Error: {message}"), done.err
    assert "finetune-refused" not in str(account.client("cloudformation").list_stacks())


@pytest.mark.ecs
def test_a_prefect_plan_without_work_pools_is_found_before_the_stack_is_made(account, prefect_url):
    class FreePlan(Handler):
        def answer(self):
            body = self.body()
            if "/work_pools/" not in self.path:
                return self.reply(*self.forward(prefect_url.removesuffix("/api"), body))
            refusal = {"detail": "Your plan does not support hybrid or push work pools."}
            return self.reply(refusal, 403 if self.command == "POST" else 404)

    with serving(FreePlan) as url:
        done = cli("aws", "up", "--image", "mine", AWS_ENDPOINT_URL=account.url, PREFECT_API_URL=f"{url}/api")
    assert done.status == 1, done.err
    assert "Prefect Cloud's free plan has no pools" in done.err, done.err
    assert "finetune-aws" not in str(account.client("cloudformation").list_stacks())


def test_another_processor_builds_with_buildx_and_a_failed_push_is_one_line(tmp_path, monkeypatch):
    (engine := Engine(tmp_path)).arch, engine.answer_push = "arm64", [{"error": "denied: expired"}]
    aws = Mock(**{"call.return_value": {"authorizationData": [{"authorizationToken": b64encode(b"AWS:fresh")}]}})
    (tmp_path / "config.json").write_text('{"auths": {"registry.test": {"username": "AWS", "password": "stale"}}}')
    with engine.serving() as url:
        for name, value in {
            "DOCKER_HOST": url.replace("http", "tcp"),
            "DOCKER_CONFIG": tmp_path,
            "PATH": tmp_path,
        }.items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(TargetError, match="needs `docker buildx`"):
            image.require_engine()
        (tmp_path / "docker").write_text(f'#!/bin/sh\necho "$@" | /usr/bin/tee {tmp_path}/called\n')
        (tmp_path / "docker").chmod(0o755)
        image.require_engine()
        with pytest.raises(TargetError, match=r"could not be built or pushed: denied: expired\. The stack is kept"):
            image.build_and_push(aws, tmp_path, "registry.test/jobs:1", print)
    assert (tmp_path / "called").read_text().startswith("buildx build --platform=linux/amd64 --load")
    assert engine.logins == [{"username": "AWS", "password": "fresh"}]


@pytest.mark.parametrize("config", [{"credsStore": "absent"}, {"credHelpers": {"gcr.io": "locked"}}])
def test_a_broken_credential_helper_is_found_before_the_stack_and_its_remedy_works(tmp_path, monkeypatch, config):
    (tmp_path / "docker-credential-locked").write_text("#!/bin/sh\necho The keychain is locked.; exit 1\n")
    (tmp_path / "docker-credential-locked").chmod(0o755)
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with Engine(tmp_path).serving() as url:
        monkeypatch.setenv("DOCKER_HOST", url.replace("http", "tcp"))
        with pytest.raises(TargetError, match=r"credential helper does not work \(.*docker-credential-.* holds \{\}"):
            image.require_engine()
        (tmp_path / "config.json").write_text("{}")
        image.require_engine()


@pytest.mark.ecs
@pytest.mark.slow
def test_from_an_empty_account_to_a_finished_run_and_back(account, engine, tmp_path, data, tiny_model):
    reach = {"AWS_ENDPOINT_URL": account.url, "DOCKER_HOST": engine.host, EMULATE_GPUS: "true", STORE: None}
    reach["AWS_DEFAULT_REGION"] = "eu-west-1"  # and not the stack's
    site = Site(tmp_path, PREFECT_API_AUTH_STRING=PASSWORD, PREFECT_SERVER_API_AUTH_STRING=PASSWORD, **reach)
    ec2, ecs, cloudformation = map(account.client, ("ec2", "ecs", "cloudformation"))

    def template():
        return cloudformation.get_template(StackName="finetune-aws")["TemplateBody"]

    with site.up(), SyncPrefectClient(site.url, auth_string=PASSWORD) as site.api:
        first = site.cli("aws", "up", "--region", "us-east-1", "--limit", "g5.12xlarge=2", "--json")
        made = first.json
        assert "Step 1/1 : FROM scratch\nPushed 2 GiB." in first.err

        assert made["store"] == f"s3://{BUCKET}"
        assert made["limits"] == {"g5.12xlarge": 2}
        assert engine.pushed == [made["image"]]
        assert made["image"].rpartition(":")[2].startswith(f"{__version__}-")
        assert engine.built[0]["platform"] == "linux/amd64"
        assert {"Dockerfile", "flows/finetune.py", "constraints.txt"} <= set(engine.built[0]["files"])
        assert not any(name.startswith((".venv", ".git/")) for name in engine.built[0]["files"])
        assert engine.logins[0]["username"] == "AWS"

        # What CloudFormation and Auto Scaling would have done, and moto does not.
        providers = ["finetune-aws-g5-12xlarge", "finetune-aws-g5-12xlarge-spot"]
        machines = account.make_cluster("finetune-aws", providers)
        ec2.create_tags(Resources=machines, Tags=[{"Key": "prefect-finetune", "Value": "finetune-aws"}])
        account.task_role = {
            "AWS_ACCESS_KEY_ID": "job",
            "AWS_SECRET_ACCESS_KEY": "job",
            "AWS_ENDPOINT_URL": account.url,
        }
        site.wait_for_worker("finetune-aws")

        values = params({"data": data, "model": tiny_model, "gpus": 1, "max_steps": 2})
        done = site.cli("run", "glue", *values, "--json")
        assert done.json["model"]["uri"].startswith(f"s3://{BUCKET}/models/")
        (task,) = account.tasks
        assert task.request["overrides"]["taskRoleArn"] == made["outputs"]["JobRole"]
        definition = ecs.describe_task_definition(taskDefinition=task.request["taskDefinition"])
        runs = site.api.read_flow_runs()
        shown = [task.request, definition, template(), done, runs, [site.logs(run.id) for run in runs]]
        assert "correct-horse" not in str(shown)
        assert "PREFECT_API" not in str([task.environment.keys(), definition])

        again = site.cli("aws", "up", "--limit", "g5.xlarge=1", "--service", "--json").json
        assert again["limits"] == {"g5.12xlarge": 2, "g5.xlarge": 1}
        assert len(engine.built) == 1
        assert template()["Parameters"]["ServiceImage"]["Default"] == made["image"]

        # A key that has changed restarts the service, though not while that would end a run.
        service = template()["Resources"]["ServiceTask"]
        account.client("ssm").put_parameter(Name="/finetune-aws/PREFECT_API_AUTH_STRING", Value="old", Overwrite=True)
        busy = site.api.read_deployment_by_name("finetune/glue").id
        busy = site.api.create_flow_run_from_deployment(busy, state=Running())
        assert f"would restart the service, and end its runs ({busy.name})" in site.cli("aws", "up").err
        assert site.cli("aws", "up", "--force").status == 0
        assert template()["Resources"]["ServiceTask"] != service
        assert "is in us-east-1" in site.cli("aws", "up", "--region", "us-west-2").err

        status = site.cli("aws", "status", "--json").json
        assert {machine["id"] for machine in status["machines"]} == set(machines)
        assert status["dollars_per_hour"] == 12

        account.fates = ["provisioning"]
        containers = definition["taskDefinition"]["containerDefinitions"]
        ecs.register_task_definition(family="finetune-aws-nodes", containerDefinitions=containers)
        of_nodes = task.request | {"taskDefinition": "finetune-aws-nodes"}
        account.answer("RunTask", of_nodes, lambda: json.loads(json.dumps(ecs.run_task(**of_nodes), default=str)))
        refused = site.cli("aws", "down")
        assert refused.status == 2
        assert "Jobs are running" in refused.err

        gone = site.cli("aws", "down", "--force", "--json").json
        assert gone["kept"] == f"s3://{BUCKET}"
        assert not any(task.alive for task in account.tasks)
        status = site.cli("aws", "status", "--json").json
        assert status["status"] == "absent"
        assert status["machines"] == []
        assert account.client("ssm").get_parameters_by_path(Path="/finetune-aws")["Parameters"] == []
        assert [target["name"] for target in site.cli("target", "ls", "--json").json["targets"]] == ["local"]
        assert site.cli("pull", done.json["model"]["id"], "-o", tmp_path / "pulled").status == 0

        fresh = site.cli("aws", "up", "--region", "us-east-1", "--dry-run", "--json").json
        assert fresh["Parameters"]["CreateBucket"]["Default"] == "false"


@pytest.mark.ecs
def test_an_existing_cluster_offers_its_own_instances(account, api, store, monkeypatch):
    machines = account.make_cluster("theirs", instance_type="p4d.24xlarge")
    monkeypatch.setenv("AWS_ENDPOINT_URL", account.url)
    target = EcsTarget(cluster="theirs", image="trainer:1", work_pool="pool")

    (offer,) = target.offers(Compute(gpus=2), FinetuneStore.current())
    request = target.request("token", FinetuneStore.current(), compute=Compute(gpus=2), offer=offer)
    variables = target.job_variables(request, 0, FinetuneStore.current())

    assert offer.gpus == 8
    assert offer.gpu == "A100"
    assert offer.price == 36
    assert offer.idle_seconds == 0
    assert variables["placement_constraints"][0]["expression"] == "ec2InstanceId in ['{}', '{}']".format(
        *sorted(machines)
    )
    assert "capacity_provider_strategy" not in variables
