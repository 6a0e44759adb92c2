"""prefect-docker's worker, taught to ask for GPUs."""

from typing import Any


def job_template() -> dict[str, Any]:
    from prefect_docker.worker import DockerWorker

    template: dict[str, Any] = DockerWorker.get_default_base_job_template()
    template["variables"]["properties"]["auto_remove"]["default"] = True
    return template


def create_arguments(gpus: int, shared_memory_mib: int) -> dict[str, Any]:
    """The `container_create_kwargs` job variable."""
    from docker.types import DeviceRequest

    arguments: dict[str, Any] = {"shm_size": f"{shared_memory_mib}m", "init": True}
    if gpus:
        arguments["device_requests"] = [dict(DeviceRequest(count=gpus, capabilities=[["gpu"]]))]
    return arguments
