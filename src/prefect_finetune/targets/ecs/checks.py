"""Finding what would fail a job on ECS, before a machine is rented."""

import re
from collections import Counter
from typing import Any

from prefect_finetune import __version__
from prefect_finetune.errors import TargetError
from prefect_finetune.store.access import AwsAccess, error_code
from prefect_finetune.targets.base import Caution, Unknown
from prefect_finetune.targets.container import is_loopback, is_private
from prefect_finetune.targets.ecs.api import Aws, is_denied
from prefect_finetune.targets.ecs.capacity import Capacity, quota_of
from prefect_finetune.targets.ecs.catalog import Catalog, quota_code

STORE_ACTIONS = ["s3:AbortMultipartUpload", "s3:DeleteObject", "s3:GetObject", "s3:PutObject"]
_ECR_IMAGE = re.compile(r"(\d{12})\.dkr\.ecr\.([\w-]+)\.amazonaws\.com/([^:@]+)(?::([^@]+))?(?:@(.+))?")
_OUR_TAG = re.compile(r"(.+)-[0-9a-f]{12}")


def identity(aws: Aws) -> str:
    return str(aws.call("sts", "get_caller_identity")["Arn"])


def _is_far(aws: Aws) -> bool:
    """Whether tasks run on other machines, as they do except on a local stand-in for ECS."""
    return not is_loopback(aws.client("ecs").meta.endpoint_url)


def is_our_image(name: str) -> bool:
    """Whether `aws up` has built it."""
    match = _ECR_IMAGE.fullmatch(name)
    return bool(match and _OUR_TAG.fullmatch(match[4] or ""))


def api_from_the_service(aws: Aws, url: str | None, has_password: bool) -> str:
    if not url or (is_loopback(url) and _is_far(aws)):
        raise TargetError(f"The service cannot reach the Prefect API on this machine ({url or 'none is set'}).")
    if is_loopback(url):
        return url
    if is_private(url):
        raise TargetError(f"{url} is a private address, which the service cannot reach.")
    risk = "Whoever reaches it can run code with your AWS roles. Give it a password and https."
    is_plain = url.startswith("http:")
    if is_plain and not has_password:
        raise TargetError(f"The Prefect API at {url} is public, and has neither a password nor https. {risk}")
    if is_plain or not has_password:
        raise Caution(f"The Prefect API at {url} is public, and has no {'https' if is_plain else 'password'}. {risk}")
    return url


def store_from_a_task(aws: Aws, uri: str, access: AwsAccess) -> str:
    if not uri.startswith("s3://"):
        raise TargetError(
            f"A container on ECS cannot see the folder {uri}. Set PREFECT_INTEGRATIONS_FINETUNE_STORE=s3://bucket/prefix."
        )
    if profile := access.session.get("profile_name"):
        raise TargetError(f'The store\'s credentials name the profile "{profile}", which a container lacks. Clear it.')
    if "aws_secret_access_key" in access.session:
        raise TargetError("The store's block holds keys, which are never sent to a task. Clear them, and use its role.")
    endpoint = Aws(access).client("s3").meta.endpoint_url
    if is_loopback(endpoint) and _is_far(aws):
        raise TargetError(f"A container on ECS cannot reach S3 on this machine ({endpoint}). Use a real bucket.")
    return uri


def _cluster(aws: Aws, name: str) -> dict[str, Any]:
    for found in aws.call("ecs", "describe_clusters", clusters=[name])["clusters"]:
        if found["status"] == "ACTIVE":
            return dict(found)
    raise TargetError(f'There is no cluster "{name}" in {aws.region}. Run `prefect-finetune aws up`, or correct it.')


def cluster(aws: Aws, name: str, capacity: list[Capacity]) -> str:
    found = _cluster(aws, name)
    if absent := [group.provider for group in capacity if group.provider not in found.get("capacityProviders", [])]:
        raise TargetError(f"The cluster lacks the capacity provider {absent[0]}. Run `prefect-finetune aws up`.")
    return str(found["clusterArn"])


def image(aws: Aws, name: str) -> str:
    match = _ECR_IMAGE.fullmatch(name)
    if not match or match[2] != aws.region:
        raise Unknown(f"{name} is not in this region's ECR, so it is first tried by a run.")
    account, _, repository, tag, digest = match.groups()
    remedy = "Run `prefect-finetune aws up` to build and push it."
    ours = _OUR_TAG.fullmatch(tag or "")
    if ours and ours[1][0].isdigit() and ours[1] != __version__:
        raise TargetError(f"The image has prefect-finetune {ours[1]} and this is {__version__}. {remedy}")
    wanted = {"imageDigest": digest} if digest else {"imageTag": tag or "latest"}
    try:
        aws.call("ecr", "describe_images", registryId=account, repositoryName=repository, imageIds=[wanted])
    except TargetError as error:
        if error_code(error) in ("ImageNotFoundException", "RepositoryNotFoundException"):
            raise TargetError(f"There is no image {name}. {remedy}") from None
        raise Unknown(str(error)) from None
    return name


def quotas(aws: Aws, capacity: list[Capacity]) -> str:
    """A run takes whichever of spot and on-demand it can get, so only a type that has neither is a failure."""
    catalog = Catalog(aws)
    machines: Counter[str] = Counter()
    advice = {}
    try:
        for group in capacity:
            count, shortfall = quota_of(catalog, group, capacity)
            machines[group.instance_type] += count
            if shortfall:
                advice[quota_code(group.instance_type, group.spot)] = f"{group.instance_type}: {shortfall}."
    except TargetError as error:
        if not advice:
            raise Unknown(str(error)) from None
    if advice:
        raise (Caution if all(machines.values()) else TargetError)(" ".join(advice.values()))
    return "every machine within the limits can be started"


def event_queue(aws: Aws, name: str) -> str:
    try:
        return str(aws.call("sqs", "get_queue_url", QueueName=name)["QueueUrl"])
    except TargetError as error:
        raise Unknown(f"{error} Runs still notice a lost task, by asking ECS.") from None


def supervision(aws: Aws, name: str) -> str:
    """A run must be able to stop its task. Asking about one that does not exist shows whether it may."""
    task = "0" * 32
    aws.items("ecs", "list_tasks", "taskArns", cluster=name, startedBy=task)
    aws.call("ecs", "describe_tasks", cluster=name, tasks=[task])
    try:
        aws.call("ecs", "stop_task", cluster=name, task=task)
    except TargetError as error:
        if is_denied(error):
            raise
    return "tasks can be listed, described and stopped"


def _require_allowed(aws: Aws, principal: str, needs: dict[str, list[str]], context: dict[str, str]) -> None:
    entries = [{"ContextKeyName": k, "ContextKeyValues": [v], "ContextKeyType": "string"} for k, v in context.items()]
    denied = []
    for resource, actions in needs.items():
        try:
            results = aws.items(
                "iam",
                "simulate_principal_policy",
                "EvaluationResults",
                PolicySourceArn=principal,
                ActionNames=actions,
                ResourceArns=[resource],
                ContextEntries=entries,
            )
        except TargetError as error:
            raise Unknown(str(error)) from None
        denied += [f"{r['EvalActionName']} on {resource}" for r in results if r["EvalDecision"] != "allowed"]
    if denied:
        raise TargetError(f"{principal} is not allowed {', '.join(denied)}. Add that to its policy.")


def launching(aws: Aws, name: str, families: list[str], roles: list[str]) -> str:
    """Check that these credentials allow what the worker needs."""
    principal = identity(aws)
    cluster_arn = _cluster(aws, name)["clusterArn"]
    if principal.endswith(":root"):
        return "the account's root user may do anything"
    if role := re.search(r":assumed-role/([^/]+)/", principal):
        try:
            principal = aws.call("iam", "get_role", RoleName=role[1])["Role"]["Arn"]
        except TargetError as error:
            raise Unknown(str(error)) from None
    needs = {
        "*": ["ecs:DescribeTaskDefinition", "ecs:RegisterTaskDefinition"],
        **{f"{cluster_arn.rpartition(':')[0]}:task-definition/{each}:1": ["ecs:RunTask"] for each in families},
        f"{cluster_arn.replace(':cluster/', ':task/')}/{'0' * 32}": ["ecs:TagResource"],
    } | {role_arn: ["iam:PassRole"] for role_arn in roles}
    context = {"ecs:cluster": cluster_arn, "iam:PassedToService": "ecs-tasks.amazonaws.com"}
    _require_allowed(aws, principal, needs, context)
    return f"{principal} may start tasks"


def job_role(aws: Aws, role: str | None, store_uri: str) -> str:
    if role is None:
        raise Unknown("There is no task_role_arn, so the container must find S3 credentials elsewhere.")
    place = f"arn:{role.split(':')[1]}:s3:::{store_uri.removeprefix('s3://')}"
    _require_allowed(aws, role, {place.partition("/")[0]: ["s3:ListBucket"], f"{place}/models": STORE_ACTIONS}, {})
    return f"{role} may use {store_uri}"
