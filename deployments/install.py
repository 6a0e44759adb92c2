"""Creating or updating what a server needs. Every function here is safe to repeat."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound, ObjectUnsupported
from prefect.workers.process import ProcessWorker

from prefect_finetune import blocks
from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.blocks.documents import DEFAULT_NAME, find, replace, save
from prefect_finetune.deployments.catalog import PREFECT_FILE, deployments
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.settings import prefect_environment
from prefect_finetune.targets.base import LOCAL, LOCAL_POOL
from prefect_finetune.targets.pool import JOB_FLOW, PoolTarget
from prefect_finetune.targets.saved import BACKENDS, saved_targets

_RETIRED_WORKERS = ("finetune-slurm", "finetune-ssh", "finetune-sky")
_RETIRED_FIELDS = {"store_only", "api_url", "work_pool"}


def install_blocks() -> None:
    for name in blocks.__all__:
        getattr(blocks, name).register_type_and_schema(_sync=True)
    if not any(target.name == LOCAL for target in saved_targets()):
        save(BACKENDS[LOCAL](), LOCAL)


def install_store() -> FinetuneStore:
    """Make the configured store the default one."""
    wanted = FinetuneStore.from_setting()
    default = find(FinetuneStore, DEFAULT_NAME)
    if wanted and (default is None or default.uri != wanted.uri):
        return save(wanted, DEFAULT_NAME)
    return FinetuneStore.current()


def install_local_pool() -> None:
    _ensure_pool(LOCAL_POOL, ProcessWorker.type, ProcessWorker.get_default_base_job_template(), lambda kept: kept)


def install_deployments() -> None:
    install_local_pool()
    definition = yaml.safe_load(PREFECT_FILE.read_text())
    # A clone's file may have schedules. Deploying one would reset it, and could remove those that users have added.
    schedules = [entry.pop("schedules", []) for entry in definition["deployments"]]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, PREFECT_FILE.name)
        file.write_text(yaml.safe_dump(definition))
        command = [sys.executable, "-P", "-m", "prefect", "--no-prompt", "deploy", "--all", "--prefect-file", str(file)]
        done = subprocess.run(
            command, env=prefect_environment(), cwd=PREFECT_FILE.parent, capture_output=True, text=True
        )
    if done.returncode:
        cause = " ".join((done.stderr or done.stdout).strip().splitlines()[-3:])
        raise TargetError(f"`prefect deploy --all` failed on {PREFECT_FILE}: {cause}")
    for deployment, shipped in zip(deployments(), schedules, strict=True):
        for schedule in shipped:
            _ensure_schedule(deployment.full_name, **schedule)
    install_weekly_schedule()


def install_weekly_schedule() -> None:
    """It is switched on in the UI. While neither the data nor the model changes, it starts no machine."""
    parameters = {"task": "mrpc", "promote": "mrpc-production"}
    with suppress(ObjectNotFound):
        _ensure_schedule("finetune/glue", "0 3 * * 1", "UTC", slug="weekly", active=False, parameters=parameters)


def _ensure_schedule(name: str, cron: str, timezone: str = "UTC", **fields: Any) -> None:
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(name)
        if all(each.slug != fields["slug"] for each in deployment.schedules):
            schedule = DeploymentScheduleCreate(schedule=CronSchedule(cron=cron, timezone=timezone), **fields)
            client.create_deployment_schedules(deployment.id, [schedule])


def install_pool(target: PoolTarget) -> None:
    _ensure_pool(target.pool, target.worker_type, target.job_template(), target.updated_template)


def install_target(target: PoolTarget) -> None:
    """The target's work pool, and the deployment that its containers are runs of. It has no code to load."""
    install_pool(target)
    with get_client(sync_client=True) as client:
        client.create_deployment(
            client.create_flow_from_name(JOB_FLOW),
            target.name,
            work_pool_name=target.pool,
            description="Each run stands for a container of another run's job. Do not start it by hand.",
            parameter_openapi_schema={},
            enforce_parameter_schema=False,
        )


def migrate_targets() -> None:
    """Up to 0.4.0, Slurm, SSH and sky targets had pools of their own types, and blocks had fields that are gone."""
    with get_client(sync_client=True) as client:
        retired = {pool.name for pool in client.read_work_pools() if pool.type in _RETIRED_WORKERS}
        for deployment in client.read_deployments():
            if deployment.work_pool_name in retired:
                client.delete_deployment(deployment.id)
        for name in retired:
            client.delete_work_pool(name)
    for target in saved_targets():
        if _RETIRED_FIELDS & (target.model_extra or {}).keys():
            block = type(target)
            replace(block(**{field: getattr(target, field) for field in block.model_fields}), target.name)


def _ensure_pool(
    name: str, worker_type: str, template: dict[str, Any], update: Callable[[dict[str, Any]], dict[str, Any] | None]
) -> None:
    """Create a pool. One that exists keeps its template, with whatever its owners have added to it."""
    with get_client(sync_client=True) as client:
        try:
            pool = client.read_work_pool(name)
        except ObjectNotFound:
            try:
                client.create_work_pool(WorkPoolCreate(name=name, type=worker_type, base_job_template=template))
            except ObjectAlreadyExists:  # `target add` and a running `up` both make a new target's pool
                pass
            except ObjectUnsupported:
                raise TargetError(
                    f"Prefect refuses the work pool {name}: Prefect Cloud's free plan has no pools for your own "
                    "machines. Unset PREFECT_API_URL to use a local server, or change plans."
                ) from None
            return
        updated = update(pool.base_job_template) if pool.type == worker_type else None
        if updated is None:
            raise InputError(
                f'The work pool "{name}" exists, but is not a {worker_type} pool that can run these jobs. '
                "Delete it, or give the target another work_pool."
            )
        if updated != pool.base_job_template:
            client.update_work_pool(name, WorkPoolUpdate(base_job_template=updated))
