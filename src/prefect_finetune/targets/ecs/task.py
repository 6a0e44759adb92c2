"""Asking ECS what became of a task. The stock worker only starts it."""

import re
from contextlib import suppress
from typing import Any

from prefect.client.schemas.objects import FlowRun

from prefect_finetune.errors import Cancelled, FinetuneError, MachineLost, NoCapacity, OutOfMemory, TargetError
from prefect_finetune.targets.allocation import Status
from prefect_finetune.targets.ecs.api import Aws
from prefect_finetune.targets.ecs.scaling import Scaling
from prefect_finetune.targets.pool import Container

OUR_REASON = "Stopped by its prefect-finetune coordinator"
_NO_CAPACITY = re.compile(
    r"RESOURCE:\w+|EMPTY CAPACITY PROVIDER|NO ACTIVE INSTANCES|MemberOf placement|\bAGENT\b"
    r"|(?i:no container instances|any container instances|provisioning capacity limit|capacity is unavailable)"
)
_HOST_GONE = ("SpotInterruption", "TerminationNotice", "InfrastructureHealth")
_SIGNALLED = (137, 143)


def why_stopped(task: dict[str, Any]) -> FinetuneError | None:
    """Return why a task stopped, or None if ECS knows no more than the job or its coordinator."""
    code = task.get("stopCode")
    containers = task.get("containers", [])
    reasons = [task.get("stoppedReason"), *(container.get("reason") for container in containers)]
    reason = "; ".join(text.rstrip(".") for text in reasons if text) or "no reason given"
    status = next((container["exitCode"] for container in containers if "exitCode" in container), None)
    if OUR_REASON in reason:
        return None
    if "OutOfMemoryError" in reason:
        return OutOfMemory("ECS killed the container for using more memory than it had reserved.")
    if code in _HOST_GONE or "Host EC2" in reason:
        return MachineLost(f"The machine was taken away ({reason}).")
    if code == "UserInitiated":
        return Cancelled(f"Someone stopped the ECS task ({reason}). Run it again to resume.")
    if _NO_CAPACITY.search(reason):
        return NoCapacity(f"ECS could not place the task ({reason}).")
    if status is None:
        return TargetError(
            f"The ECS task stopped before its container ran ({reason}). Run `prefect-finetune target check`."
        )
    if status in _SIGNALLED:
        return MachineLost(f"The container was ended by a signal (status {status}).")
    if status:
        return TargetError(
            f"The container ended with status {status} without reporting. Read its log in CloudWatch. Check that it "
            "has this version of prefect-finetune, and reaches the store."
        )
    return None


class EcsTask(Container):
    def __init__(self, aws: Aws, cluster: str, token: str) -> None:
        self.aws = aws
        self.cluster = cluster
        self.token = token
        self._arns: list[str] = []
        self._seen = False
        self._scaling: Scaling | None = None

    def _find(self, pid: str | None) -> list[str]:
        # A worker can die between starting a task and recording its id, or start two if an answer is lost.
        listed = self.aws.items("ecs", "list_tasks", "taskArns", cluster=self.cluster, startedBy=self.token)
        self._arns = list(dict.fromkeys([*([pid.partition("::")[2]] if pid else []), *self._arns, *listed]))
        return self._arns

    def _describe(self, arns: list[str]) -> list[dict[str, Any]]:
        return list(self.aws.call("ecs", "describe_tasks", cluster=self.cluster, tasks=arns)["tasks"]) if arns else []

    def status(self, run: FlowRun) -> Status | None:
        tasks = self._describe(self._arns or self._find(run.infrastructure_pid))
        if not tasks:
            # ECS may not know a task that it has just started, and forgets one an hour after it stopped.
            return Status("stopped", MachineLost("ECS no longer knows the task.")) if self._seen else None
        self._seen = True
        live = [task for task in tasks if task["lastStatus"] not in ("STOPPED", "DELETED")]
        if not live:
            return Status("stopped", why_stopped(tasks[0]))
        placed = [task for task in live if task["lastStatus"] != "PROVISIONING"]
        return self._placed(placed[0]) if placed else self._waiting(live[0])

    def _waiting(self, task: dict[str, Any]) -> Status:
        if "capacityProviderName" not in task:
            return Status("waiting")
        if self._scaling is None:
            self._scaling = Scaling(self.aws, self.cluster, task["capacityProviderName"], task["createdAt"])
        try:
            return self._scaling.status()
        except TargetError as error:
            return Status("waiting", detail=f"Cannot tell whether a machine is coming. {str(error).rstrip('.')}")

    def _placed(self, task: dict[str, Any]) -> Status:
        """ECS drains a spot machine that has had its two minutes' notice, and leaves its tasks running."""
        machines = []
        if arn := task.get("containerInstanceArn"):
            with suppress(TargetError):  # the task's own state matters more
                asked = {"cluster": self.cluster, "containerInstances": [arn]}
                machines = self.aws.call("ecs", "describe_container_instances", **asked)["containerInstances"]
        if any(machine["status"] == "DRAINING" for machine in machines):
            return Status("placed", MachineLost("AWS gave notice that it will take the machine away."))
        return Status("placed")

    def stop(self, run: FlowRun) -> None:
        for task in self._describe(self._find(run.infrastructure_pid)):
            if task["desiredStatus"] != "STOPPED":
                self.aws.call("ecs", "stop_task", cluster=self.cluster, task=task["taskArn"], reason=OUR_REASON)

    def start_error(self, message: str) -> FinetuneError:
        if match := _NO_CAPACITY.search(message):
            return NoCapacity(f"ECS has no machine free for the task ({match[0]}).")
        return super().start_error(message)
