"""Whether Auto Scaling is bringing a machine for a task that waits for one."""

import math
import time
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from prefect_finetune.errors import NoCapacity, TargetError
from prefect_finetune.targets.allocation import Status
from prefect_finetune.targets.ecs.api import Aws
from prefect_finetune.targets.ecs.capacity import instances, is_busy, registered

JOIN_MINUTES = 12
"""A machine that has not joined its cluster within this time is taken to be broken."""
_OTHER_ZONES_SECONDS = 20
"""After a launch has failed in one zone, Auto Scaling tries the others at once."""
_FAILED = ("Failed", "Cancelled")


class Scaling:
    def __init__(self, aws: Aws, cluster: str, provider: str, since: datetime) -> None:
        """The task has waited for a machine of this capacity provider `since` then."""
        self.aws = aws
        self.cluster = cluster
        self.provider = provider
        self.since = since
        self._failing_since = math.inf

    @cached_property
    def _group(self) -> str:
        answer = self.aws.call("ecs", "describe_capacity_providers", capacityProviders=[self.provider])
        arn: str = answer["capacityProviders"][0]["autoScalingGroupProvider"]["autoScalingGroupArn"]
        return arn.rpartition("autoScalingGroupName/")[2]

    def status(self) -> Status:
        """ECS asks for two machines at first, so a failed launch counts only if the task has no other to wait for."""
        machines = instances(self.aws, **{"tag:aws:autoscaling:groupName": [self._group]})
        members = {each["ec2InstanceId"]: each for each in registered(self.aws, self.cluster, "ACTIVE", "DRAINING")}
        booting = [machine for machine in machines if machine["InstanceId"] not in members]
        joined = [members[machine["InstanceId"]] for machine in machines if machine["InstanceId"] in members]
        free = [member for member in joined if member["status"] == "ACTIVE" and not is_busy(member)]

        failure = None if booting or free else self._launch_failure()
        self._failing_since = min(self._failing_since, time.monotonic()) if failure else math.inf
        if time.monotonic() - self._failing_since >= _OTHER_ZONES_SECONDS:
            return Status("waiting", NoCapacity(f"AWS could not start a machine: {failure}"))
        if booting and not free:
            return self._while_booting(max(booting, key=lambda machine: machine["LaunchTime"]))
        return Status("waiting")

    def _while_booting(self, machine: dict[str, Any]) -> Status:
        name = machine["InstanceId"]
        # A broken machine from before the task ends itself, and its successor gets its own time.
        waited = datetime.now(UTC) - max(machine["LaunchTime"], self.since)
        if waited < timedelta(minutes=JOIN_MINUTES):
            return Status("waiting", detail=f"The machine {name} is booting", machine_is_coming=True)
        error = TargetError(
            f"The machine {name} has started, and has not joined the cluster {self.cluster} in {JOIN_MINUTES} minutes. "
            f"Read its boot log with `aws ec2 get-console-output --latest --instance-id {name}`. "
            "If its stack was made by an earlier version, run `prefect-finetune aws up`."
        )
        return Status("waiting", error)

    def _launch_failure(self) -> str | None:
        """Return why the latest launch failed, unless another is still under way."""
        answer = self.aws.call(
            "autoscaling", "describe_scaling_activities", AutoScalingGroupName=self._group, MaxRecords=20
        )
        recent = [each for each in answer["Activities"] if each["StartTime"] >= self.since]  # newest first
        under_way = [each for each in recent if each["StatusCode"] not in ("Successful", *_FAILED)]
        if under_way or not recent or recent[0]["StatusCode"] not in _FAILED:
            return None
        return str(recent[0].get("StatusMessage", recent[0]["Cause"]))
