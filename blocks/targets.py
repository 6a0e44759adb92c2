"""Targets: a work pool and its limits. A run's `target` parameter is the name of one of these blocks."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from prefect.blocks.core import Block
from prefect.settings import get_current_settings
from prefect_aws import AwsCredentials
from pydantic import Field

from prefect_finetune.blocks.documents import find, name_of, saved_names
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.spec.parameters import Compute
from prefect_finetune.targets import docker, ecs
from prefect_finetune.targets.container import container_environment, is_loopback

LOCAL = "local"
LOCAL_POOL = "finetune-local"


class Target(Block, ABC):
    kind: ClassVar[str]

    max_gpus: int | None = Field(default=None, ge=0, description="The most GPUs that one run may ask for.")

    @property
    def name(self) -> str:
        return name_of(self)

    def require_fit(self, compute: Compute) -> None:
        if self.max_gpus is not None and (compute.gpus or 0) > self.max_gpus:
            raise InputError(
                f'gpus: target "{self.name}" allows {self.max_gpus} and the run asks for {compute.gpus}. '
                "Lower gpus, or raise the target's max_gpus."
            )


class LocalTarget(Target):
    """Train on the machine that runs the flow: a worker of the pool `finetune-local`, or your own terminal."""

    _block_type_name = "Finetune Local Target"
    _block_type_slug = "finetune-local-target"
    kind = LOCAL

    @property
    def name(self) -> str:
        return self._block_document_name or LOCAL


class RemoteTarget(Target, ABC):
    """A target whose jobs are flow runs of their own, in a container."""

    worker_type: ClassVar[str]

    image: str = Field(description="An image with this version of prefect-finetune.")
    default_for_gpus: bool = Field(default=False, description="Take runs that ask for GPUs and name no target.")
    work_pool: str | None = Field(default=None, description="Unset: finetune- and the target's name.")
    shared_memory_mib: int = Field(default=8192, ge=64, description="The size of /dev/shm.")
    api_url: str | None = Field(
        default=None, description="The Prefect API as the container reaches it. Unset: the worker's."
    )
    env: dict[str, str] = Field(default_factory=dict, description="Variables for the container. No secrets.")

    @property
    def pool(self) -> str:
        return self.work_pool or f"finetune-{self.name}"

    @abstractmethod
    def job_template(self) -> dict[str, Any]: ...

    @abstractmethod
    def job_variables(self, compute: Compute, store: FinetuneStore) -> dict[str, Any]:
        """All that a job needs of its infrastructure, so that an edit to this block applies to the next run."""

    def require_reachable(self, store: FinetuneStore) -> None:
        """Refuse a run whose container could not reach the store or the Prefect API."""

    def worker_environment(self) -> dict[str, str]:
        return {}


class DockerTarget(RemoteTarget):
    """Train in a container, on the Docker engine of the machine that runs the pool's worker."""

    _block_type_name = "Finetune Docker Target"
    _block_type_slug = "finetune-docker-target"
    kind = worker_type = "docker"

    def job_template(self) -> dict[str, Any]:
        return docker.job_template()

    def job_variables(self, compute: Compute, store: FinetuneStore) -> dict[str, Any]:
        arguments = docker.create_arguments(compute.gpus or 0, self.shared_memory_mib)
        environment, volumes = container_environment(self.api_url, self.env), []
        if not store.bucket:
            # The folder appears at the same path, and its files must stay this user's.
            volumes.append(f"{store.uri}:{store.uri}")
            arguments["user"] = f"{os.getuid()}:{os.getgid()}"
            environment |= {"HOME": "/tmp", "USER": "finetune"}
        return {"image": self.image, "env": environment, "volumes": volumes, "container_create_kwargs": arguments}

    def require_reachable(self, store: FinetuneStore) -> None:
        if not store.bucket and ":" in str(Path(store.uri)):
            raise InputError(f"Docker cannot mount the store at {store.uri}, which holds a colon. Move it.")


class EcsTarget(RemoteTarget):
    """Train as a task on an ECS cluster with EC2 capacity."""

    _block_type_name = "Finetune ECS Target"
    _block_type_slug = "finetune-ecs-target"
    kind = worker_type = "ecs"

    cluster: str = Field(description="The cluster's name or ARN.")
    credentials: AwsCredentials | None = Field(
        default=None, description="A saved credentials block for ECS. Unset: the machine's own."
    )
    capacity_provider: str | None = Field(default=None, description="Unset: the instances already registered.")
    task_role_arn: str | None = Field(default=None, description="The container's role; it needs the store.")
    execution_role_arn: str | None = Field(default=None, description="The role that pulls the image.")
    vcpus_per_process: float = Field(default=3, gt=0, description="vCPUs reserved per GPU or CPU process.")
    memory_mib_per_process: int = Field(default=14000, ge=512, description="Memory per GPU or CPU process.")

    def job_template(self) -> dict[str, Any]:
        return ecs.job_template()

    def job_variables(self, compute: Compute, store: FinetuneStore) -> dict[str, Any]:
        processes = compute.gpus or compute.processes
        variables: dict[str, Any] = {
            "cluster": self.cluster,
            "image": self.image,
            "family": self.pool,
            "cpu": round(1024 * self.vcpus_per_process * processes),
            "memory": self.memory_mib_per_process * processes,
            "resource_requirements": ecs.gpu_requirements(compute.gpus or 0),
            "shared_memory": self.shared_memory_mib,
            "task_role_arn": self.task_role_arn,
            "execution_role_arn": self.execution_role_arn,
            "env": container_environment(self.api_url, self.env),
        }
        if self.capacity_provider:
            strategy = {"capacityProvider": self.capacity_provider, "weight": 1, "base": 0}
            variables["capacity_provider_strategy"] = [strategy]
        if self.credentials:
            variables["aws_credentials"] = {"$ref": {"block_document_id": str(self.credentials._block_document_id)}}
        return {name: value for name, value in variables.items() if value is not None}

    def require_reachable(self, store: FinetuneStore) -> None:
        if not store.bucket:
            raise InputError(
                f'target: "{self.name}" runs on ECS, which cannot see the folder {store.uri}. '
                "Set PREFECT_INTEGRATIONS_FINETUNE_STORE=s3://bucket/prefix."
            )
        api_url = self.api_url or get_current_settings().api.url
        endpoint = (self.credentials or AwsCredentials()).get_client("ecs").meta.endpoint_url
        if (not api_url or is_loopback(api_url)) and not is_loopback(endpoint):
            raise InputError(
                f"target: a container on ECS cannot reach the Prefect API on this machine ({api_url}). Use "
                f'Prefect Cloud or a server that the cluster can reach, or set api_url on "{self.name}".'
            )


KINDS: dict[str, type[Target]] = {kind.kind: kind for kind in (LocalTarget, DockerTarget, EcsTarget)}


def saved_targets(with_local: bool = False) -> list[Target]:
    """`with_local` adds the target `local`, which exists whether or not it is saved."""
    found = (find(kind, name) for kind in KINDS.values() for name in saved_names(kind))
    targets = [target for target in found if target]
    if with_local and not any(target.name == LOCAL for target in targets):
        targets.insert(0, LocalTarget())
    return targets


def choose_target(compute: Compute) -> Target:
    targets = saved_targets(with_local=True)
    defaults = [t for t in targets if isinstance(t, RemoteTarget) and t.default_for_gpus]
    if compute.target is None and compute.gpus and defaults:
        matches: list[Target] = [*defaults]
    else:
        matches = [target for target in targets if target.name == (compute.target or LOCAL)]
    if not matches:
        names = [target.name for target in targets]
        raise InputError(f'target: there is none named "{compute.target}". {suggest(str(compute.target), names)}')
    if len(matches) > 1:
        names = [f"{target.name} ({target.kind})" for target in matches]
        raise InputError(f"target: {' and '.join(names)} both claim this run. Name one, or edit the other block.")
    return matches[0]
