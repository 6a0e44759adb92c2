"""The Docker target."""

import os
from contextlib import closing, suppress
from functools import partial
from typing import Any

from prefect.client.schemas.objects import FlowRun
from prefect_aws import MinIOCredentials
from pydantic import Field

from prefect_finetune.blocks.documents import name_of
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import TargetError
from prefect_finetune.launch.hardware import local_gpus
from prefect_finetune.launch.heartbeat import Report, read_beat, report_path
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.store import Store
from prefect_finetune.store.index import file_name
from prefect_finetune.targets.allocation import Allocation, Request, Status
from prefect_finetune.targets.base import FixedPriceTarget, Unknown, finding
from prefect_finetune.targets.claims import claim
from prefect_finetune.targets.container import container_environment
from prefect_finetune.targets.pool import Container, PoolAllocation, PoolTarget

_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_MINIO_FIELDS = {"aws_access_key_id": "minio_root_user", "aws_secret_access_key": "minio_root_password"}


class DockerTarget(FixedPriceTarget, PoolTarget):
    """Train in a container, on the Docker engine of the machine that runs the pool's worker."""

    _block_type_name = "Finetune Docker Target"
    _block_type_slug = "finetune-docker-target"
    backend = worker_type = "docker"

    gpus: int | None = Field(
        default=None,
        ge=0,
        description="The Docker engine's machine has this many GPUs. The default is as many as this machine has.",
    )

    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]:
        return [self._offer(self.name, gpus=self.gpus)]

    def reserve(self, request: Request, store: FinetuneStore) -> Request | None:
        """Return the request with GPUs of its own, if enough are free. Docker would give every container the same."""
        wanted = request.compute.gpus
        if not wanted:
            return request
        installed = map(str, range(self.gpus or max(len(local_gpus()), wanted)))
        devices = claim(store.opened, f"docker/{file_name(self.pool)}.json", request, installed, wanted)
        return request.placed(devices=",".join(devices)) if devices else None

    def start(self, request: Request, store: FinetuneStore) -> Allocation:
        return _AllocationOfFreeGpus(self, request, store)

    def container(self, request: Request, node: int, store: FinetuneStore) -> Container:
        return _DockerContainer(store.opened, report_path(request.token, node))

    def job_template(self) -> dict[str, Any]:
        from prefect_docker.worker import DockerWorker

        template: dict[str, Any] = DockerWorker.get_default_base_job_template()
        template["variables"]["properties"]["auto_remove"]["default"] = True
        # The worker would otherwise pull an untagged image every time, which fails for one that was built here.
        template["variables"]["properties"]["image_pull_policy"]["default"] = "IfNotPresent"
        return template

    def job_variables(self, request: Request, node: int, store: FinetuneStore) -> dict[str, Any]:
        arguments = create_arguments(request.placement.get("devices"), self.shared_memory_mib)
        environment = container_environment(_store_variables(store) | self.env)
        volumes = []
        if not store.bucket:
            # The folder appears at the same path, and its files must stay this user's.
            volumes.append(f"{store.uri}:{store.uri}")
            arguments["user"] = f"{os.getuid()}:{os.getgid()}"
            environment |= {"HOME": "/tmp", "USER": "finetune"}
        return {"image": self.image, "env": environment, "volumes": volumes, "container_create_kwargs": arguments}

    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        def mount() -> str:
            if not store.bucket and ":" in store.uri:
                raise TargetError(f"Docker cannot mount the store at {store.uri}, which holds a colon. Move it.")
            return "the container needs credentials in the store's block" if store.bucket else "mounted from the host"

        found = [*super().check(store, thorough), finding("store from a job", mount)]
        return [*found, finding("image", lambda: check_image(self.image))] if thorough else found


class _AllocationOfFreeGpus(PoolAllocation):
    def __init__(self, target: DockerTarget, request: Request, store: FinetuneStore) -> None:
        super().__init__(target, request, store)
        self._reserve = partial(target.reserve, request, store)

    def status(self) -> Status:
        if not self._runs:
            reserved = self._reserve()
            if reserved is None:
                return Status("queued", detail=f"Other jobs have the GPUs of {self._target.name}, so this one waits")
            try:
                self.submit(reserved)
            except TargetError as error:
                return Status("stopped", error)
        return super().status()


class _DockerContainer(Container):
    """Only the worker need reach the engine, and it reports nothing but a failure. So this goes by the node's word."""

    def __init__(self, store: Store, report: str) -> None:
        self._store = store
        self._report = report

    def status(self, run: FlowRun) -> Status | None:
        if run.state and run.state.is_crashed():
            ended = TargetError(f"The container has ended. {run.state.message}")
            return Status("stopped", ended) if run.infrastructure_pid else None
        report = read_beat(self._store, self._report, Report)
        return Status("stopped" if report and report.left else "placed")

    def stop(self, run: FlowRun) -> None:
        """Its node has been told to leave, and that ends it."""


def _store_variables(store: FinetuneStore) -> dict[str, str]:
    """Anyone who sees a run sees its job variables, so these only name the block's keys. The worker fills them in."""
    if not store.bucket:
        return {}
    access = store.access
    fields = _MINIO_FIELDS if isinstance(store.bucket.credentials, MinIOCredentials) else {}
    block = f"prefect.blocks.{store.get_block_type_slug()}.{name_of(store)}.bucket.credentials"
    keys = {key.upper(): f"{{{{ {block}.{fields.get(key, key)} }}}}" for key in _KEYS if key in access.session}
    session = {name: value for name, value in access.session.items() if name not in _KEYS}
    return access.model_copy(update={"session": session}).to_environment() | keys


def create_arguments(devices: str | None, shared_memory_mib: int) -> dict[str, Any]:
    """The `container_create_kwargs` job variable."""
    from docker.types import DeviceRequest

    arguments: dict[str, Any] = {"shm_size": f"{shared_memory_mib}m", "init": True}
    if devices:
        arguments["device_requests"] = [dict(DeviceRequest(device_ids=devices.split(","), capabilities=[["gpu"]]))]
    return arguments


def check_image(image: str) -> str:
    """Ask this machine's engine, which is the worker's if `up` runs here."""
    import docker

    try:
        with closing(docker.from_env(timeout=20)) as client:
            with suppress(docker.errors.ImageNotFound):
                client.images.get(image)
                return f"{image} is on this machine"
            try:
                client.images.get_registry_data(image)
            except docker.errors.APIError:
                raise TargetError(
                    f"There is no image {image} here or in a registry. Build it: docker build -t {image} ."
                ) from None
            return f"{image} can be pulled"
    except docker.errors.DockerException as error:
        raise Unknown(f"No Docker engine answers here ({error}). The worker's machine needs one.") from None
