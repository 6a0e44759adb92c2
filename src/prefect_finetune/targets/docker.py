"""prefect-docker's worker, taught to ask for GPUs."""

from contextlib import closing, suppress
from typing import Any

from prefect_finetune.errors import TargetError
from prefect_finetune.targets.findings import Unknown


def job_template() -> dict[str, Any]:
    from prefect_docker.worker import DockerWorker

    template: dict[str, Any] = DockerWorker.get_default_base_job_template()
    template["variables"]["properties"]["auto_remove"]["default"] = True
    # The worker would otherwise pull an untagged image every time, which fails for one that was built here.
    template["variables"]["properties"]["image_pull_policy"]["default"] = "IfNotPresent"
    return template


def create_arguments(gpus: int, shared_memory_mib: int) -> dict[str, Any]:
    """The `container_create_kwargs` job variable."""
    from docker.types import DeviceRequest

    arguments: dict[str, Any] = {"shm_size": f"{shared_memory_mib}m", "init": True}
    if gpus:
        arguments["device_requests"] = [dict(DeviceRequest(count=gpus, capabilities=[["gpu"]]))]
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
