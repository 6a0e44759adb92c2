"""The stock ECS worker, taught to ask for GPUs."""

from copy import deepcopy
from typing import Any

from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import LONGEST_STOP_SECONDS
from prefect_finetune.spec.plans import Offer

_EARLIER_STOP_SECONDS = 120
"""From SIGTERM to SIGKILL, in the pools of version 0.3.0."""

OWN_VARIABLES: dict[str, dict[str, Any]] = {
    "resource_requirements": {"description": "The container's GPUs.", "type": "array", "default": []},
    "placement_constraints": {"description": "Which instances may run the task.", "type": "array", "default": []},
    "secrets": {"description": "References to the container's secrets.", "type": "array", "default": []},
    "shared_memory": {"description": "The size of /dev/shm in MiB.", "type": "integer", "default": 8192},
    "started_by": {"description": "Lets a coordinator find the task.", "type": "string", "default": "prefect-finetune"},
    "network_mode": {"description": "Nodes need host or awsvpc.", "type": "string", "default": "bridge"},
}


def new() -> dict[str, Any]:
    """The stock template on EC2 capacity. All that varies by run is in RunTask, so one task definition serves."""
    from prefect_aws.workers.ecs_worker import ECSWorker

    template: dict[str, Any] = ECSWorker.get_default_base_job_template()
    variables = template["variables"]["properties"]
    job = template["job_configuration"]
    variables["launch_type"]["default"] = "EC2"
    variables["match_latest_revision_in_family"]["default"] = True
    variables |= deepcopy(OWN_VARIABLES)

    # Task-level sizes are hard limits, which would cap whatever a run asks for its container.
    for task_level in (job["task_definition"], job["task_run_request"]["overrides"]):
        del task_level["cpu"], task_level["memory"]
    job["task_definition"]["containerDefinitions"][0] |= {
        "linuxParameters": {"sharedMemorySize": "{{ shared_memory }}", "initProcessEnabled": True},
        "stopTimeout": LONGEST_STOP_SECONDS,
        "secrets": "{{ secrets }}",
    }
    _add_network_mode(template)
    job["task_run_request"] |= {"startedBy": "{{ started_by }}", "placementConstraints": "{{ placement_constraints }}"}
    override = job["task_run_request"]["overrides"]["containerOverrides"][0]
    override["resourceRequirements"] = "{{ resource_requirements }}"
    return template


def _add_network_mode(template: dict[str, Any]) -> None:
    """Make the network mode a variable. A mode that the pool's owners have set becomes its default."""
    definition = template["job_configuration"]["task_definition"]
    variable = dict(OWN_VARIABLES["network_mode"])
    variable["default"] = definition.get("networkMode", variable["default"])
    template["variables"]["properties"]["network_mode"] = variable
    definition["networkMode"] = "{{ network_mode }}"


def updated(template: dict[str, Any]) -> dict[str, Any] | None:
    missing = OWN_VARIABLES.keys() - template.get("variables", {}).get("properties", {}).keys()
    if missing - {"network_mode"}:
        return None
    template = deepcopy(template)
    if missing:
        _add_network_mode(template)
    for container in template["job_configuration"]["task_definition"]["containerDefinitions"]:
        if container.get("stopTimeout") == _EARLIER_STOP_SECONDS:
            container["stopTimeout"] = LONGEST_STOP_SECONDS
    return template


def request(compute: Compute, offer: Offer) -> dict[str, Any]:
    """The job variables that size and place a task. It reserves the same share of the machine as of its GPUs."""
    gpus = compute.gpus or 0
    variables: dict[str, Any] = {
        "cpu": int(1024 * (offer.vcpus or 1) * offer.share(gpus)),
        "memory": offer.ram_mib(gpus),
        "resource_requirements": [{"type": "GPU", "value": str(gpus)}] if gpus else [],
    }
    # Ranks listen on ports that nobody knows beforehand, which a bridge cannot publish.
    if group := offer.placement.get("security_group"):
        network = {"subnets": offer.placement["subnets"].split(","), "securityGroups": [group]}
        variables |= {"network_mode": "awsvpc", "vpc_id": offer.placement["vpc"], "network_configuration": network}
    elif compute.nodes > 1:
        variables["network_mode"] = "host"
    if provider := offer.placement.get("provider"):
        variables["capacity_provider_strategy"] = [{"capacityProvider": provider, "weight": 1, "base": 0}]
    if expression := offer.placement.get("constraint"):
        variables["placement_constraints"] = [{"type": "memberOf", "expression": expression}]
    return variables
