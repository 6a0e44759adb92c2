"""Finding the region of a stack. AWS is asked, so that it works from any machine and for any teammate."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.store.access import AwsAccess
from prefect_finetune.targets.ecs.api import Aws, is_denied
from prefect_finetune.targets.ecs.stack import Stack

_ALWAYS_ENABLED = "us-east-1"


def _regions_with(name: str, aws: Aws, tell: Callable[[str], None]) -> list[str]:
    try:
        regions = [each["RegionName"] for each in aws.call("ec2", "describe_regions")["Regions"]]
    except TargetError as error:
        if not is_denied(error):
            raise
        tell(f"Warning: only {aws.region} is searched for the stack. {error}")
        regions = [aws.region]
    stacks = {region: Stack(aws.in_region(region), name, tell) for region in regions}
    for stack in stacks.values():  # a session makes its clients in one thread
        stack.aws.client("cloudformation")
    with ThreadPoolExecutor(len(stacks)) as threads:
        answers = {region: threads.submit(stack.describe) for region, stack in stacks.items()}
    unread = [region for region, answer in answers.items() if answer.exception()]
    found = [region for region in regions if region not in unread and answers[region].result()]
    if not found and unread:
        tell(f"Warning: these regions could not be searched for the stack: {', '.join(unread)}.")
    return found


def connect(name: str, region: str | None, tell: Callable[[str], None]) -> Aws:
    """Connect to the region that has the stack or, if none has, to the one that is given or configured."""
    # The name is part of the bucket's, which may have 63 characters.
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,22}[a-z0-9])?", name) or "--" in name:
        raise InputError(f'--name: "{name}" will not do. Use up to 24 lower-case letters, digits and single dashes.')
    aws = Aws(AwsAccess(), region)
    if region and Stack(aws, name, tell).describe():
        return aws
    configured = region or aws.configured_region
    found = _regions_with(name, aws.in_region(configured or _ALWAYS_ENABLED), tell)
    where = f"The stack {Stack(aws, name, tell).name} is in {' and '.join(found)}."
    if found and region:
        raise InputError(f"--region: {where} Leave --region out, or give a second stack another --name.")
    if len(found) > 1:
        if configured not in found:
            raise InputError(f"{where} Choose one with --region.")
        tell(f"Warning: {where} This is about {configured}; --region chooses another.")
    return aws.in_region(found[0]) if len(found) == 1 else aws
