"""Creating, changing and deleting the CloudFormation stack."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.store.access import error_code
from prefect_finetune.targets.ecs.api import Aws
from prefect_finetune.targets.ecs.capacity import instances
from prefect_finetune.targets.ecs.network import delete_groups
from prefect_finetune.targets.ecs.stack_template import METADATA, Choices, parameters, render

_CHANGE_SECONDS = 3600
_GOOD = ("CREATE_COMPLETE", "UPDATE_COMPLETE")


class Stack:
    def __init__(self, aws: Aws, name: str, tell: Callable[[str], None]) -> None:
        self.aws = aws
        self.name = Choices(name=name).stack
        self.tell = tell

    def describe(self, stack_id: str | None = None) -> dict[str, Any] | None:
        try:
            found: dict[str, Any] = self.aws.call("cloudformation", "describe_stacks", StackName=stack_id or self.name)
        except TargetError as error:
            if error_code(error) == "ValidationError":  # CloudFormation has no code of its own for a missing stack
                return None
            raise
        return next((stack for stack in found["Stacks"] if stack["StackStatus"] != "DELETE_COMPLETE"), None)

    def choices(self) -> Choices | None:
        if self.describe() is None:
            return None
        body = self.aws.call("cloudformation", "get_template", StackName=self.name)["TemplateBody"]
        if not isinstance(body, dict) or METADATA not in body.get("Metadata", {}):
            raise InputError(f"The stack {self.name} was not made by prefect-finetune. Choose another --name.")
        return Choices.model_validate(body["Metadata"][METADATA])

    @property
    def outputs(self) -> dict[str, str]:
        return {entry["OutputKey"]: entry["OutputValue"] for entry in (self.describe() or {}).get("Outputs", [])}

    def _events(self, stack_id: str) -> list[dict[str, Any]]:
        return self.aws.items("cloudformation", "describe_stack_events", "StackEvents", StackName=stack_id)

    def _settle(self, stack_id: str) -> dict[str, Any] | None:
        stack = self.describe(stack_id)
        while stack and stack["StackStatus"].endswith("IN_PROGRESS"):
            status = stack["StackStatus"]
            self.tell(f"{self.name}: {status}")
            change = {"UPDATE": "update", "DELETE": "delete"}.get(status.partition("_")[0], "create")
            self.aws.wait("cloudformation", f"stack_{change}_complete", _CHANGE_SECONDS, StackName=stack_id)
            stack = self.describe(stack_id)
        return stack

    def _failure(self, stack: dict[str, Any]) -> TargetError:
        cause = stack.get("StackStatusReason", "no reason given")
        for event in self._events(stack["StackId"]):  # newest first; the earliest failure caused the rest
            if event["ResourceStatus"].endswith("FAILED") and event["LogicalResourceId"] != self.name:
                cause = f"{event['LogicalResourceId']}: {event.get('ResourceStatusReason')}"
            if event.get("ResourceStatusReason") == "User Initiated":
                break
        return TargetError(f"The stack {self.name} is {stack['StackStatus']}. {cause} Mend that, and run this again.")

    def settled(self) -> dict[str, Any] | None:
        """The stack once no change is under way. One whose creation failed holds nothing, and is cleared away."""
        found = self.describe()
        stack = self._settle(found["StackId"]) if found else None
        if stack and stack["StackStatus"] == "ROLLBACK_COMPLETE":
            self.delete()
            return None
        return stack

    def deploy(self, choices: Choices) -> None:
        request = {
            "StackName": self.name,
            "TemplateBody": json.dumps(render(choices), separators=(",", ":")),
            "Parameters": [{"ParameterKey": k, "ParameterValue": str(v)} for k, v in parameters(choices).items()],
            "Capabilities": ["CAPABILITY_IAM"],
        }
        if self.describe() is None:
            # In an account that has never used ECS, a capacity provider can be made before ECS's own role is.
            with suppress(TargetError):
                self.aws.call("iam", "create_service_linked_role", AWSServiceName="ecs.amazonaws.com")
            stack_id = self.aws.call("cloudformation", "create_stack", **request)["StackId"]
        else:
            try:
                stack_id = self.aws.call("cloudformation", "update_stack", **request)["StackId"]
            except TargetError as error:
                if "No updates are to be performed" in str(error):
                    return
                raise
        stack = self._settle(stack_id)
        if stack is None:
            raise TargetError(f"The stack {self.name} was deleted meanwhile. Run this again.")
        if stack["StackStatus"] not in _GOOD:
            raise self._failure(stack)

    def machines(self) -> list[dict[str, Any]]:
        return instances(self.aws, **{"tag:prefect-finetune": [self.name]})

    def jobs(self) -> list[dict[str, Any]]:
        """The tasks of jobs that have not been told to stop."""
        try:
            arns = self.aws.items("ecs", "list_tasks", "taskArns", cluster=self.name)
        except TargetError as error:
            if error_code(error) == "ClusterNotFoundException":
                return []
            raise
        batches = (arns[start : start + 100] for start in range(0, len(arns), 100))
        answers = (
            self.aws.call("ecs", "describe_tasks", cluster=self.name, tasks=b, include=["TAGS"]) for b in batches
        )
        tasks = [task for answer in answers for task in answer["tasks"] if task["desiredStatus"] != "STOPPED"]
        return [task for task in tasks if not task.get("group", "").startswith("service:")]

    def stop_jobs(self, seconds: float) -> None:
        """Stop them, and give them time to checkpoint."""
        arns = [job["taskArn"] for job in self.jobs()]
        for arn in arns:
            self.aws.call("ecs", "stop_task", cluster=self.name, task=arn, reason="prefect-finetune aws down")
        if arns:
            self.aws.wait("ecs", "tasks_stopped", seconds, cluster=self.name, tasks=arns[:100])

    def delete(self) -> None:
        stack = self.describe()
        if stack is None:
            return
        # CloudFormation would wait for machines that are protected from scale-in.
        tagged = [{"Name": "tag:prefect-finetune", "Values": [self.name]}]
        for group in self.aws.items("autoscaling", "describe_auto_scaling_groups", "AutoScalingGroups", Filters=tagged):
            name = group["AutoScalingGroupName"]
            self.aws.call("autoscaling", "update_auto_scaling_group", AutoScalingGroupName=name, MinSize=0, MaxSize=0)
        if ids := [machine["InstanceId"] for machine in self.machines()]:
            self.aws.call("ec2", "terminate_instances", InstanceIds=ids)
        if vpc := self.outputs.get("Network"):
            delete_groups(self.aws, vpc)
        self.aws.call("cloudformation", "delete_stack", StackName=self.name)
        if left := self._settle(stack["StackId"]):
            raise self._failure(left)

    def secrets(self, variables: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Return the SSM parameters that exist, by variable."""
        names = [f"/{self.name}/{variable}" for variable in variables]
        if not names:
            return {}
        found = self.aws.call("ssm", "get_parameters", Names=names, WithDecryption=True)["Parameters"]
        return {parameter["Name"].rpartition("/")[2]: parameter for parameter in found}

    def keep_secret(self, variable: str, value: str) -> None:
        self.aws.call(
            "ssm", "put_parameter", Name=f"/{self.name}/{variable}", Value=value, Type="SecureString", Overwrite=True
        )

    def forget_secrets(self, variables: list[str]) -> None:
        if variables:
            self.aws.call("ssm", "delete_parameters", Names=[f"/{self.name}/{variable}" for variable in variables])
