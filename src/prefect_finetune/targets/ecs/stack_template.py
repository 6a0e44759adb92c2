"""The CloudFormation template, filled in for one account's choices."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from prefect_finetune.targets.ecs.capacity import SCALE_IN_MINUTES, Capacity
from prefect_finetune.targets.ecs.scaling import JOIN_MINUTES

TEMPLATE_FILE = Path(__file__).with_name("stack.yaml")
METADATA = "PrefectFinetune"
MOST_TYPES = 10
"""A cluster takes 20 capacity providers."""


class Choices(BaseModel):
    """Kept in the stack's template, so that a later `aws up` changes only what it is told to."""

    name: str
    limits: dict[str, int] = {}
    zones: dict[str, list[str]] = {}
    """Where each instance type is offered."""
    bucket: str = ""
    makes_bucket: bool = True
    disk_gib: int = 200
    idle_minutes: int = SCALE_IN_MINUTES
    """The default is that of a stack from version 0.3.0."""
    own_image: str | None = None
    service_image: str = ""
    api_url: str = ""
    secrets: dict[str, str] = {}
    """The service's, as ARNs by variable."""
    secret_versions: str = ""
    """A task reads its secrets once, so the service's definition must change when they do."""

    @property
    def stack(self) -> str:
        return f"finetune-{self.name}"

    @property
    def capacity(self) -> list[Capacity]:
        return [
            Capacity(
                provider=f"{self.stack}-{instance_type.replace('.', '-')}" + ("-spot" if spot else ""),
                instance_type=instance_type,
                spot=spot,
                limit=limit,
                zones=self.zones[instance_type],
                idle_minutes=self.idle_minutes,
                disk_gib=self.disk_gib,
            )
            for instance_type, limit in sorted(self.limits.items())
            for spot in (False, True)
        ]


def _in_zones(value: Any, zones: list[str]) -> Any:
    """A copy in which each list entry that names a per-zone resource has become one entry per zone."""
    if isinstance(value, dict):
        return {key: _in_zones(item, zones) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    entries = []
    for item in value:
        name = item.get("Ref") if isinstance(item, dict) else item
        if isinstance(name, str) and name.endswith("EachZone"):
            entries += [_renamed(item, "EachZone", zone[-1].upper()) for zone in zones]
        else:
            entries.append(_in_zones(item, zones))
    return entries


def _renamed(value: Any, marker: str, suffix: str) -> Any:
    return json.loads(json.dumps(value).replace(marker, suffix))


def _take(resources: dict[str, Any], marker: str) -> dict[str, Any]:
    return {name: resources.pop(name) for name in list(resources) if name.endswith(marker)}


def render(choices: Choices) -> dict[str, Any]:
    template: dict[str, Any] = yaml.safe_load(TEMPLATE_FILE.read_text())
    per_zone, per_offer = (_take(template["Resources"], marker) for marker in ("EachZone", "EachOffer"))
    zones = sorted({zone for offered in choices.zones.values() for zone in offered})
    resources = template["Resources"] = _in_zones(template["Resources"], zones)

    for letter in (zone[-1] for zone in zones):
        resources |= _renamed(per_zone, "EachZone", letter.upper())
        # Addresses follow from the letter, so that adding a zone replaces no other zone's subnet.
        resources[f"Subnet{letter.upper()}"]["Properties"] |= {
            "AvailabilityZone": {"Fn::Sub": f"${{AWS::Region}}{letter}"},
            "CidrBlock": f"10.77.{ord(letter) - ord('a')}.0/24",
        }

    providers = resources["Providers"]["Properties"]["CapacityProviders"] = []
    for capacity in choices.capacity:
        suffix = capacity.provider.removeprefix(choices.stack).title().replace("-", "")
        resources |= _in_zones(_renamed(per_offer, "EachOffer", suffix), capacity.zones)
        group = resources[f"Group{suffix}"]["Properties"]
        group["MaxSize"] = str(capacity.limit)
        policy = group["MixedInstancesPolicy"]
        policy["InstancesDistribution"]["OnDemandPercentageAboveBaseCapacity"] = 0 if capacity.spot else 100
        policy["LaunchTemplate"]["Overrides"] = [{"InstanceType": capacity.instance_type}]
        provider = resources[f"Provider{suffix}"]["Properties"]
        provider["Name"] = capacity.provider
        provider["AutoScalingGroupProvider"]["ManagedScaling"]["MaximumScalingStepSize"] = capacity.limit
        providers.append({"Ref": f"Provider{suffix}"})

    _, scripts = resources["Machine"]["Properties"]["LaunchTemplateData"]["UserData"]["Fn::Base64"]["Fn::Sub"]
    scripts |= {variable: TEMPLATE_FILE.with_name(file).read_text() for variable, file in scripts.items()}

    (container,) = resources["ServiceTask"]["Properties"]["ContainerDefinitions"]
    container["Command"] += ["--target", choices.name]
    if choices.service_image and choices.secrets:
        container["Environment"].append({"Name": "FINETUNE_SECRET_VERSIONS", "Value": choices.secret_versions})
        container["Secrets"] = [{"Name": name, "ValueFrom": arn} for name, arn in choices.secrets.items()]

    for name, value in parameters(choices).items():
        template["Parameters"][name]["Default"] = value
    return template | {"Metadata": {METADATA: choices.model_dump(exclude_none=True)}}


def parameters(choices: Choices) -> dict[str, Any]:
    return {
        "BucketName": choices.bucket,
        "CreateBucket": json.dumps(choices.makes_bucket),
        "DiskGib": choices.disk_gib,
        "IdleMinutes": choices.idle_minutes,
        "JoinMinutes": JOIN_MINUTES + 3,  # so that a run which waits for the machine gives up first, and can name it
        "ServiceImage": choices.service_image,
        "PrefectApiUrl": choices.api_url if choices.service_image else "",
    }
