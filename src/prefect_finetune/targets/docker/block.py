"""The Docker target."""

import os
from contextlib import closing, suppress
from typing import Any

from pydantic import Field

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import TargetError
from prefect_finetune.launch.hardware import local_gpus
from prefect_finetune.spec.jobs import Channel
from prefect_finetune.spec.parameters import Compute
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.store.index import file_name
from prefect_finetune.targets.base import FixedPriceTarget, Unknown, finding
from prefect_finetune.targets.claims import claim
from prefect_finetune.targets.container import COMMAND, FlowContainerTarget, container_environment


class DockerTarget(FixedPriceTarget, FlowContainerTarget):
    """Train in a container, on the Docker engine of the machine that runs the pool's worker."""

    _block_type_name = "Finetune Docker Target"
    _block_type_slug = "finetune-docker-target"
    kind = worker_type = "docker"

    gpus: int | None = Field(
        default=None,
        ge=0,
        description="The Docker engine's machine has this many GPUs. The default is as many as this machine has.",
    )

    def offers(self, store: FinetuneStore) -> list[Offer]:
        return [self._offer(self.name, gpus=self.gpus)]

    def reserve(self, offer: Offer, compute: Compute, channel: Channel, store: FinetuneStore) -> Offer | None:
        if not compute.gpus:
            return offer
        installed = self.gpus or max(len(local_gpus()), compute.gpus)
        # Asked for a number of GPUs, Docker gives every container the same ones.
        devices = claim(
            store.opened, f"docker/{file_name(self.pool)}.json", channel, map(str, range(installed)), compute.gpus
        )
        return offer.model_copy(update={"placement": {"devices": ",".join(devices)}}) if devices else None

    def job_template(self) -> dict[str, Any]:
        return _job_template()

    def job_variables(self, compute: Compute, offer: Offer, store: FinetuneStore, token: str) -> dict[str, Any]:
        arguments = create_arguments(offer.placement.get("devices"), self.shared_memory_mib)
        environment, volumes = container_environment(self.api_url, self.env), []
        if not store.bucket:
            # The folder appears at the same path, and its files must stay this user's.
            volumes.append(f"{store.uri}:{store.uri}")
            arguments["user"] = f"{os.getuid()}:{os.getgid()}"
            environment |= {"HOME": "/tmp", "USER": "finetune"}
        variables = {"env": environment, "volumes": volumes, "container_create_kwargs": arguments}
        return {"image": self.image, "command": COMMAND, **variables}

    def findings(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        def mount() -> str:
            if not store.bucket and ":" in store.uri:
                raise TargetError(f"Docker cannot mount the store at {store.uri}, which holds a colon. Move it.")
            return "the container needs credentials in the store's block" if store.bucket else "mounted from the host"

        found = [*super().findings(store, thorough), finding("store from a job", mount)]
        return [*found, finding("image", lambda: check_image(self.image))] if thorough else found


def _job_template() -> dict[str, Any]:
    from prefect_docker.worker import DockerWorker

    template: dict[str, Any] = DockerWorker.get_default_base_job_template()
    template["variables"]["properties"]["auto_remove"]["default"] = True
    # The worker would otherwise pull an untagged image every time, which fails for one that was built here.
    template["variables"]["properties"]["image_pull_policy"]["default"] = "IfNotPresent"
    return template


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
