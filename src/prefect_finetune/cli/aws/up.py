"""`aws up`: the stack, the image, and the blocks, pool and target that lead runs to them."""

from pathlib import Path

import yaml
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, WorkPoolFilter
from prefect_aws import AwsCredentials, S3Bucket

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.blocks.documents import DEFAULT_NAME, find, save
from prefect_finetune.cli.aws.options import Options, api_secrets, choose
from prefect_finetune.cli.output import Output
from prefect_finetune.cli.targets import require_free_name, save_target
from prefect_finetune.client.server import prefect_api
from prefect_finetune.deployments.install import install_blocks, install_deployments, install_pool
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.settings import PREFIX
from prefect_finetune.targets.base import LOCAL_POOL, finding
from prefect_finetune.targets.ecs import checks
from prefect_finetune.targets.ecs import image as images
from prefect_finetune.targets.ecs.api import Aws
from prefect_finetune.targets.ecs.block import EcsTarget
from prefect_finetune.targets.ecs.regions import connect
from prefect_finetune.targets.ecs.stack import Stack
from prefect_finetune.targets.ecs.stack_template import Choices, render


def dry_run(options: Options, output: Output) -> None:
    try:
        aws = connect(options.name, options.region, output.aside)
        choices = choose(aws, Stack(aws, options.name, output.aside).choices(), options)
    except TargetError as error:
        if any(pair.endswith("=0") for pair in options.limits):
            raise
        output.aside(f"Warning: {error} The zones and the bucket's name below are placeholders.")
        choices = options.applied_to(None)
        choices.zones = {name: ["a", "b"] for name in choices.limits}
        choices.bucket = f"{choices.stack}-store"
    if options.service is not None:
        choices.service_image = (
            (choices.service_image or options.image or "image-to-be-built") if options.service else ""
        )
    if output.as_json:
        output.result(render(choices))
    else:
        output.line(yaml.safe_dump(render(choices), sort_keys=False))


def _require_reachable_api(aws: Aws, choices: Choices, output: Output) -> None:
    has_password = bool(choices.secrets or api_secrets())
    api = finding("", lambda: checks.api_from_the_service(aws, choices.api_url, has_password))
    if api.status == "failed":
        raise InputError(f"{api.message} --service needs the API, which --api-url sets. Nothing was created.")
    if api.status == "warning":
        output.aside(f"Warning: {api.message}")


def _require_no_runs() -> None:
    running = FlowRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING", "PAUSED"]}}})
    with get_client(sync_client=True) as client:
        pool = WorkPoolFilter.model_validate({"name": {"any_": [LOCAL_POOL]}})
        if runs := client.read_flow_runs(flow_run_filter=running, work_pool_filter=pool):
            raise InputError(
                f"This would restart the service, and end its runs ({', '.join(run.name for run in runs)}). "
                "Wait for them, or add --force; they resume from their checkpoints when started again."
            )


def up(options: Options, output: Output) -> None:
    aws = connect(options.name, options.region, output.aside)
    stack = Stack(aws, options.name, output.aside)
    stack.choices()  # refuses a stranger's stack before anything is done to it
    before = stack.choices() if stack.settled() else None
    choices = choose(aws, before, options)
    wants_service = options.wants_service(choices)
    if wants_service or options.api_url:
        _require_reachable_api(aws, choices, output)
    source = None if choices.own_image else images.source_folder(options.source)

    def image() -> str:
        return choices.own_image or f"{stack.outputs.get('Repository')}:{images.image_tag(source or Path())}"

    builds = source and options.build and finding("", lambda: checks.image(aws, image())).status != "ok"
    if builds:
        images.require_engine()
    kept = {name: parameter["Value"] for name, parameter in stack.secrets(choices.secrets).items()}
    new_secrets = {
        name: value for name, value in api_secrets().items() if name in choices.secrets and kept.get(name) != value
    }

    with prefect_api():
        # Whatever Prefect may refuse comes before anything that AWS would bill.
        require_free_name(EcsTarget, options.name)
        if before and before.service_image and not options.force:
            service = (image() if wants_service else "", choices.api_url, choices.secrets)
            if new_secrets or service != (before.service_image, before.api_url, before.secrets):
                _require_no_runs()
        install_blocks()
        install_pool(find(EcsTarget, options.name) or EcsTarget(cluster=stack.name, image="", work_pool=stack.name))
        install_deployments()

        for variable, value in new_secrets.items():
            stack.keep_secret(variable, value)
        choices.secret_versions = " ".join(str(each["Version"]) for each in stack.secrets(choices.secrets).values())
        choices.service_image = choices.service_image if wants_service else ""
        output.aside(f"Deploying the stack {stack.name} in {aws.region}.")
        stack.deploy(choices)
        stack.forget_secrets([name for name in (before.secrets if before else ()) if name not in choices.secrets])
        if builds and source:
            output.aside(f"Building {image()}.")
            images.build_and_push(aws, source, image(), output.aside)
        store = _save_store(choices, aws, output)
        target = _save_target(choices, stack, image())
        findings = target.check(store, thorough=True)
        # The service comes last: it needs its image and the blocks, or CloudFormation waits for it in vain.
        if wants_service:
            if missing := [found for found in findings if (found.check, found.status) == ("image", "failed")]:
                raise TargetError(f"All but the service is set up. {missing[0].message}")
            choices.service_image = image()
            stack.deploy(choices)

    facts = {"Stack": f"{stack.name} in {aws.region}", "Store": store.uri, "Image": image()}
    facts["Limits"] = ", ".join(f"{count} x {name}" for name, count in choices.limits.items())
    facts["Target"] = f"{options.name}, which takes the runs that ask for GPUs"
    facts["Workers"] = "the Fargate service" if wants_service else "run `prefect-finetune up`, and keep it running"
    output.facts(facts)
    for found in findings:
        if found.status != "ok" and found.check != "worker":
            heading = "Not checked" if found.status == "unknown" else "Still to do"
            output.line(f"{heading} ({found.check}): {found.message}")
    result = {"stack": stack.name, "region": aws.region, "target": options.name, "store": store.uri, "image": image()}
    output.result(result | {"limits": choices.limits, "service": wants_service, "outputs": stack.outputs})


def _credentials(choices: Choices, aws: Aws) -> AwsCredentials:
    """Only the region: each machine brings its own identity."""
    saved = find(AwsCredentials, choices.stack)
    if saved and saved.region_name == aws.region:
        return saved
    return save(AwsCredentials(region_name=aws.region), choices.stack)


def _save_store(choices: Choices, aws: Aws, output: Output) -> FinetuneStore:
    store = find(FinetuneStore, DEFAULT_NAME)
    if not (store and store.bucket and store.bucket.bucket_name == choices.bucket):
        if store:
            output.aside(f"Runs now use the new bucket. What they stored before stays in {store.uri}.")
        bucket = S3Bucket(bucket_name=choices.bucket, credentials=_credentials(choices, aws))
        store = save(FinetuneStore(bucket=bucket), DEFAULT_NAME)
    setting = FinetuneStore.from_setting()
    if setting and setting.uri != store.uri:
        output.aside(f"Warning: {PREFIX}STORE overrides the new store with {setting.uri}. Unset it.")
    return store


def _save_target(choices: Choices, stack: Stack, image: str) -> EcsTarget:
    outputs = stack.outputs
    values = {
        "cluster": stack.name,
        "credentials": _credentials(choices, stack.aws),
        "capacity": choices.capacity,
        "image": image,
        "task_role_arn": outputs["JobRole"],
        "execution_role_arn": outputs["ExecutionRole"],
        "vpc_id": outputs["Network"],
        "log_group": stack.name,
        "event_queue": stack.name,
        "default_for_gpus": True,
    }
    return save_target(EcsTarget, choices.name, values)
