"""The Docker target."""

import os
from typing import Any

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.blocks.targets import ContainerTarget, OwnMachine
from prefect_finetune.errors import TargetError
from prefect_finetune.spec.parameters import Compute
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.targets import docker
from prefect_finetune.targets.container import COMMAND, container_environment
from prefect_finetune.targets.findings import finding


class DockerTarget(OwnMachine, ContainerTarget):
    """Train in a container, on the Docker engine of the machine that runs the pool's worker."""

    _block_type_name = "Finetune Docker Target"
    _block_type_slug = "finetune-docker-target"
    kind = worker_type = "docker"

    def offers(self, store: FinetuneStore) -> list[Offer]:
        return [self._offer(self.name)]

    def job_template(self) -> dict[str, Any]:
        return docker.job_template()

    def job_variables(self, compute: Compute, offer: Offer, store: FinetuneStore, token: str) -> dict[str, Any]:
        arguments = docker.create_arguments(compute.gpus or 0, self.shared_memory_mib)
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
        return [*found, finding("image", lambda: docker.check_image(self.image))] if thorough else found
