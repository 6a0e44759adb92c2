"""From the options of `aws up`, and what the stack has now, to what it should have."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from prefect.settings import get_current_settings

from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.launch.cuda import OTHER_BUILD, is_before_turing
from prefect_finetune.store.access import error_code
from prefect_finetune.targets.ecs import checks
from prefect_finetune.targets.ecs.api import Aws
from prefect_finetune.targets.ecs.catalog import Catalog
from prefect_finetune.targets.ecs.stack_template import MOST_TYPES, Choices

DEFAULT_LIMITS = {"g5.xlarge": 1, "g5.12xlarge": 1}
DEFAULT_IDLE_MINUTES = 5


@dataclass(frozen=True)
class Options:
    name: str
    region: str | None
    limits: tuple[str, ...]
    service: bool | None
    image: str | None
    build: bool
    source: Path | None
    api_url: str | None
    disk_gib: int | None
    idle_minutes: int | None
    force: bool

    def wants_service(self, choices: Choices) -> bool:
        return bool(choices.service_image) if self.service is None else self.service

    def applied_to(self, before: Choices | None) -> Choices:
        """Return the choices with these options' plain values. What is not given stays as it was."""
        choices = before or Choices(name=self.name, idle_minutes=DEFAULT_IDLE_MINUTES)
        given = {name: getattr(self, name) for name in ("disk_gib", "idle_minutes", "api_url")}
        given["limits"] = _limits(choices.limits, self.limits)
        return choices.model_copy(update={name: value for name, value in given.items() if value is not None})


def api_secrets() -> dict[str, str]:
    """Return what this process shows the Prefect API, by the name of its variable."""
    settings = get_current_settings()
    key = settings.api.key
    password = settings.api.auth_string
    headers = settings.client.custom_headers
    held = {
        "PREFECT_API_KEY": key.get_secret_value() if key else None,
        "PREFECT_API_AUTH_STRING": password.get_secret_value() if password else None,
        "PREFECT_CLIENT_CUSTOM_HEADERS": json.dumps(headers) if headers else None,
    }
    return {name: value for name, value in held.items() if value}


def _limits(before: dict[str, int], pairs: tuple[str, ...]) -> dict[str, int]:
    limits = dict(before)
    for pair in pairs:
        match = re.fullmatch(r"([a-z][a-z0-9-]*\.[a-z0-9-]+)=(\d+)", pair)
        if not match:
            raise InputError(f'--limit: "{pair}" is not a limit. Write it as g5.12xlarge=2; 0 removes a type.')
        limits[match[1]] = int(match[2])
    limits = {name: count for name, count in (limits or DEFAULT_LIMITS).items() if count}
    if not 0 < len(limits) <= MOST_TYPES:
        raise InputError(f"--limit: that leaves {len(limits)} instance types. Keep between 1 and {MOST_TYPES}.")
    return limits


def _zones(aws: Aws, instance_type: str, own_image: bool) -> list[str]:
    catalog = Catalog(aws)
    zones = catalog.zones(instance_type)
    if not zones:
        raise InputError(f"--limit: AWS offers no {instance_type} in {aws.region}. Check the name, or the region.")
    shape = catalog.shape(instance_type)
    if shape.obstacle or (instance_type[0] in "gp" and not shape.gpus):
        obstacle = shape.obstacle or "it has no whole NVIDIA GPU"
        raise InputError(f"--limit: {instance_type} cannot be used: {obstacle}. Choose another type.")
    if is_before_turing(shape.gpu or "") and not own_image:
        raise InputError(
            f"--limit: {instance_type} cannot be used: the image's build of torch does not support the {shape.gpu}. "
            f"Choose a newer type or, in an --image of your own, {OTHER_BUILD}."
        )
    return zones


def _has_bucket(aws: Aws, bucket: str, account: str) -> bool:
    try:
        aws.call("s3", "head_bucket", Bucket=bucket, ExpectedBucketOwner=account)
    except TargetError as error:
        if error_code(error) in ("404", "NoSuchBucket"):
            return False
        raise TargetError(f"The bucket {bucket} may be another account's: {error} Choose another --name.") from None
    return True


def choose(aws: Aws, before: Choices | None, options: Options) -> Choices:
    choices = options.applied_to(before)
    choices.own_image = options.image or (None if options.source else choices.own_image)
    _, partition, _, _, account, _ = checks.identity(aws).split(":", 5)
    choices.zones = {name: _zones(aws, name, bool(choices.own_image)) for name in choices.limits}
    if before is None:
        choices.bucket = f"{choices.stack}-{account}-{aws.region}"
        choices.makes_bucket = not _has_bucket(aws, choices.bucket, account)
    if not options.wants_service(choices):  # then nothing on AWS meets Prefect
        return choices.model_copy(update={"secrets": {}})
    choices.api_url = choices.api_url or get_current_settings().api.url or ""
    parameter = f"arn:{partition}:ssm:{aws.region}:{account}:parameter/{choices.stack}"
    choices.secrets = {name: f"{parameter}/{name}" for name in api_secrets()} or choices.secrets
    return choices
