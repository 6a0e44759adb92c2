"""`target add`, `target ls`, `target check` and `target rm`."""

import re
import uuid
from contextlib import suppress
from typing import Any, TypeVar

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from pydantic import ValidationError

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.blocks.documents import find, save
from prefect_finetune.cli.output import Output
from prefect_finetune.client.server import prefect_api
from prefect_finetune.deployments.install import install_target
from prefect_finetune.errors import InputError, TargetError, suggest
from prefect_finetune.formatting import describe_dollars, describe_seconds
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.fields import explain
from prefect_finetune.spec.plans import RentedMachine
from prefect_finetune.targets.base import LOCAL, Target, finding
from prefect_finetune.targets.pool import JOB_FLOW, PoolTarget
from prefect_finetune.targets.saved import BACKENDS, InvalidTarget, choose_target, saved_targets

TargetT = TypeVar("TargetT", bound=Target)


def add(backend: str, name: str, values: dict[str, Any], output: Output) -> None:
    block = BACKENDS[backend]
    if field := min(values.keys() - block.model_fields.keys(), default=None):
        raise InputError(f'"{field}" is not a field of {backend} targets. {suggest(field, block.model_fields)}')
    with prefect_api():
        target = save_target(block, name, block.resolve_fields(values))
    output.line(
        f"Saved the {backend} target {name}." + (" It takes the runs that ask for GPUs." if target.is_default else "")
    )
    output.result(_describe(target))


def require_free_name(block: type[Target], name: str) -> None:
    if not re.fullmatch(r"[a-z0-9-]+", name) or (name == LOCAL and block.backend != LOCAL):
        raise InputError(
            f'"{name}" cannot name this target. Use lower-case letters, digits and dashes, and not "local".'
        )
    for other in saved_targets():
        if other.name == name and isinstance(other, InvalidTarget):
            raise InputError(other.problem)
        if other.name == name and type(other) is not block:
            raise InputError(f'"{name}" is a {other.backend} target. Remove it first, or choose another name.')


def save_target(block: type[TargetT], name: str, values: dict[str, Any]) -> TargetT:
    """Create a target or change the given fields of it, with its pool and deployment."""
    require_free_name(block, name)
    others = [other for other in saved_targets() if other.name != name and not isinstance(other, InvalidTarget)]
    if existing := find(block, name):
        values = {field: getattr(existing, field) for field in block.model_fields} | values
    elif "default_for_gpus" in block.model_fields:
        values = {"default_for_gpus": not any(other.is_default for other in others)} | values
    try:
        target = block(**values)
    except ValidationError as error:
        raise InputError(explain(error, block)) from None
    target.require_usable()
    target = save(target, name)
    if isinstance(target, PoolTarget):
        install_target(target)
    for other in others:
        if target.is_default and other.is_default:
            save(other.model_copy(update={"default_for_gpus": False}), other.name)
    return target


def list_all(output: Output) -> None:
    with prefect_api():
        saved = saved_targets(with_local=True)
    targets = list(map(_describe, saved))
    output.table([{name: _cell(value) for name, value in target.items()} for target in targets])
    machines: list[RentedMachine] = []
    unknown = {}
    for target in saved:
        if isinstance(target, InvalidTarget):
            output.line(f"Warning: {target.problem}")
        try:
            machines += target.machines()
        except TargetError as error:
            unknown[target.name] = str(error)
            output.line(f"Warning: the machines of {target.name} could not be listed. {error}")
    if machines:
        output.line("\nMachines that are being paid for:")
        output.table(list(map(_machine_row, machines)))
    output.result({"targets": targets, "machines": [each.model_dump() for each in machines], "unlisted": unknown})


def _cell(value: object) -> str:
    if value is None or value is False:
        return ""
    return "yes" if value is True else str(value)


def _machine_row(machine: RentedMachine) -> dict[str, str]:
    used = {"up for": describe_seconds(machine.seconds), "est. cost": describe_dollars(machine.estimated_dollars)}
    return machine.model_dump(exclude={"seconds", "estimated_dollars"}) | used


def check(name: str | None, output: Output) -> None:
    with prefect_api():
        target = choose_target(Compute(target=name, gpus=1))
        store = FinetuneStore.current()

        def write_and_read() -> str:
            path = f"checks/{uuid.uuid4().hex}.probe"
            store.opened.backend.write(path, b"")
            store.opened.backend.read(path)
            store.opened.backend.delete(path)
            return store.uri

        findings = [finding("store", write_and_read), *target.check(store, thorough=True)]
    output.table([found.model_dump() for found in findings])
    output.partial = {"target": target.name, "findings": [found.model_dump() for found in findings]}
    if failed := [found.check for found in findings if found.status == "failed"]:
        raise TargetError(f'The target "{target.name}" is not ready. Failed: {", ".join(failed)}.')
    output.result(output.partial)


def remove(name: str, output: Output) -> None:
    with prefect_api():
        targets = {target.name: target for target in saved_targets()}
        if name not in targets:
            raise InputError(f'There is no saved target named "{name}". `prefect-finetune target ls` lists them.')
        ended = targets[name].end_machines()  # first, so that a failure leaves the target to try again with
        remove_target(targets[name])
    output.line(f"Removed the target {name}" + (f", and ended {', '.join(ended)}." if ended else "."))
    output.result({"removed": name, "ended": ended})


def remove_target(target: Target) -> None:
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        client.delete_deployment(client.read_deployment_by_name(f"{JOB_FLOW}/{target.name}").id)
    if isinstance(target, InvalidTarget):
        with get_client(sync_client=True) as client:
            client.delete_block_document(target.document.id)
    else:
        type(target).delete(target.name)


def _describe(target: Target) -> dict[str, Any]:
    return {
        "name": target.name,
        "kind": target.backend,
        "work_pool": target.pool,
        "max_gpus": target.max_gpus,
        "default_for_gpus": target.is_default,
    }
