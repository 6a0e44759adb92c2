"""The stock ECS worker, taught to ask for GPUs."""

from typing import Any

STOP_SECONDS = 120
"""From SIGTERM to SIGKILL: the time for a last checkpoint."""


def job_template() -> dict[str, Any]:
    """The stock template on EC2 capacity. All that varies by run is in RunTask, so one task definition serves."""
    from prefect_aws.workers.ecs_worker import ECSWorker

    template: dict[str, Any] = ECSWorker.get_default_base_job_template()
    variables, job = template["variables"]["properties"], template["job_configuration"]
    variables["launch_type"]["default"] = "EC2"
    variables["match_latest_revision_in_family"]["default"] = True
    variables["resource_requirements"] = {
        "title": "Resource Requirements",
        "description": "The container's GPUs, as ECS resource requirements.",
        "type": "array",
        "items": {"type": "object"},
        "default": [],
    }
    variables["shared_memory"] = {
        "title": "Shared Memory",
        "description": "The size of /dev/shm in MiB. Ranks exchange gradients through it.",
        "type": "integer",
        "default": 8192,
    }

    # Task-level sizes are hard limits, which would cap whatever a run asks for its container.
    for task_level in (job["task_definition"], job["task_run_request"]["overrides"]):
        del task_level["cpu"], task_level["memory"]
    job["task_definition"]["containerDefinitions"][0] |= {
        "linuxParameters": {"sharedMemorySize": "{{ shared_memory }}", "initProcessEnabled": True},
        "stopTimeout": STOP_SECONDS,
    }
    override = job["task_run_request"]["overrides"]["containerOverrides"][0]
    override["resourceRequirements"] = "{{ resource_requirements }}"
    return template


def gpu_requirements(gpus: int) -> list[dict[str, str]]:
    return [{"type": "GPU", "value": str(gpus)}] if gpus else []
