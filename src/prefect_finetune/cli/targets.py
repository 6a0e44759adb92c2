"""`target add`, `target ls` and `target rm`."""

import re
from contextlib import suppress
from typing import Any

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from prefect_aws import AwsCredentials
from pydantic import ValidationError

from prefect_finetune.blocks.documents import find, save
from prefect_finetune.blocks.targets import KINDS, LOCAL, LOCAL_POOL, RemoteTarget, Target, saved_targets
from prefect_finetune.cli.output import Output
from prefect_finetune.cli.server import prefect_api
from prefect_finetune.deployments.install import install_target
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.spec.fields import explain
from prefect_finetune.tasks.dispatch import JOB_FLOW


def add(kind: str, name: str, values: dict[str, Any], output: Output) -> None:
    if not re.fullmatch(r"[a-z0-9-]+", name) or (name == LOCAL and kind != LOCAL):
        raise InputError(
            f'"{name}" cannot name this target. Use lower-case letters, digits and dashes, and not "local".'
        )
    block = KINDS[kind]
    for field in values.keys() - block.model_fields.keys():
        raise InputError(f'"{field}" is not a field of {kind} targets. {suggest(field, block.model_fields)}')
    with prefect_api():
        if isinstance(credentials := values.get("credentials"), str):
            values["credentials"] = find(AwsCredentials, credentials)
            if values["credentials"] is None:
                raise InputError(f'credentials: no aws-credentials block is named "{credentials}". Save it first.')
        target = save_target(block, name, values)
    output.line(
        f"Saved the {kind} target {name}." + (" It takes the runs that ask for GPUs." if _is_default(target) else "")
    )
    output.result(_describe(target))


def save_target(block: type[Target], name: str, values: dict[str, Any]) -> Target:
    """Create a target or change the given fields of it, with its pool and deployment."""
    others = [other for other in saved_targets() if (type(other), other.name) != (block, name)]
    if clash := [other for other in others if other.name == name]:
        raise InputError(f'"{name}" is a {clash[0].kind} target. Remove it first, or choose another name.')
    if existing := find(block, name):
        values = {field: getattr(existing, field) for field in block.model_fields} | values
    elif issubclass(block, RemoteTarget):
        values = {"default_for_gpus": not any(map(_is_default, others))} | values
    try:
        target = save(block(**values), name)
    except ValidationError as error:
        raise InputError(explain(error, block)) from None
    if isinstance(target, RemoteTarget):
        install_target(target)
        for other in filter(_is_default, others if target.default_for_gpus else ()):
            save(other.model_copy(update={"default_for_gpus": False}), other.name)
    return target


def list_all(output: Output) -> None:
    with prefect_api():
        targets = [_describe(target) for target in saved_targets(with_local=True)]
    output.table(
        [{k: "" if v in (None, False) else "yes" if v is True else str(v) for k, v in t.items()} for t in targets]
    )
    output.result({"targets": targets})


def remove(name: str, output: Output) -> None:
    with prefect_api():
        targets = {target.name: target for target in saved_targets()}
        if name not in targets:
            raise InputError(f'There is no saved target named "{name}". `prefect-finetune target ls` lists them.')
        remove_target(targets[name])
    output.line(f"Removed the target {name}.")
    output.result({"removed": name})


def remove_target(target: Target) -> None:
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        client.delete_deployment(client.read_deployment_by_name(f"{JOB_FLOW}/{target.name}").id)
    type(target).delete(target.name)


def _is_default(target: Target) -> bool:
    return isinstance(target, RemoteTarget) and target.default_for_gpus


def _describe(target: Target) -> dict[str, Any]:
    return {
        "name": target.name,
        "kind": target.kind,
        "work_pool": target.pool if isinstance(target, RemoteTarget) else LOCAL_POOL,
        "max_gpus": target.max_gpus,
        "default_for_gpus": _is_default(target),
    }
