"""A security group for each job of several nodes, so that its tasks reach each other and nothing else reaches them."""

import time
from contextlib import suppress

from prefect_finetune.errors import TargetError
from prefect_finetune.store.access import error_code
from prefect_finetune.targets.ecs.api import Aws

_PREFIX = "finetune-job-"
_SPREAD_SECONDS = 120


def create_group(aws: Aws, vpc: str, token: str) -> dict[str, str]:
    """Return the placement of the job's tasks."""
    subnets = aws.items("ec2", "describe_subnets", "Subnets", Filters=[{"Name": "vpc-id", "Values": [vpc]}])
    named = {"GroupName": _PREFIX + token, "Description": "The nodes of one job."}
    group = aws.call("ec2", "create_security_group", VpcId=vpc, **named)["GroupId"]
    try:
        _open_to_members(aws, group)
    except TargetError:
        delete_group(aws, group)
        raise
    return {"vpc": vpc, "security_group": group, "subnets": ",".join(subnet["SubnetId"] for subnet in subnets)}


def _open_to_members(aws: Aws, group: str) -> None:
    """EC2 is eventually consistent, so for a while it may not know a group that it has just made."""
    rule = {"IpProtocol": "tcp", "FromPort": 1024, "ToPort": 65535, "UserIdGroupPairs": [{"GroupId": group}]}
    deadline = time.monotonic() + _SPREAD_SECONDS
    while True:
        try:
            aws.call("ec2", "authorize_security_group_ingress", GroupId=group, IpPermissions=[rule])
            return
        except TargetError as error:
            if error_code(error) != "InvalidGroup.NotFound" or time.monotonic() > deadline:
                raise
        time.sleep(2)


def delete_group(aws: Aws, group: str) -> None:
    with suppress(TargetError):  # one that is still in use costs nothing, and `aws down` removes it
        aws.call("ec2", "delete_security_group", GroupId=group)


def delete_groups(aws: Aws, vpc: str) -> None:
    """Remove those that dead coordinators have left, which would keep the network from being deleted."""
    filters = [{"Name": "vpc-id", "Values": [vpc]}, {"Name": "group-name", "Values": [f"{_PREFIX}*"]}]
    for group in aws.items("ec2", "describe_security_groups", "SecurityGroups", Filters=filters):
        delete_group(aws, group["GroupId"])
