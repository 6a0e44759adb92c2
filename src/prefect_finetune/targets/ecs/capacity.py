"""The machines that an ECS cluster has or can start."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from prefect_finetune.errors import NoCapacity, TargetError
from prefect_finetune.spec.plans import Offer
from prefect_finetune.targets.ecs.api import Aws
from prefect_finetune.targets.ecs.catalog import Catalog, quota_code

# ECS scales in after 15 idle minutes, and starts two machines when it scales out from none.
SCALE_IN_MINUTES = 15
_MACHINES_FROM_ZERO = 2
# Assumed, not measured.
_BOOT_SECONDS = 180
_PULL_SECONDS = 240
_SYSTEM_MIB = 30 * 1024
"""Of the disk, for the system and the image."""
_NVME_MIB_PER_SECOND = 1000


class Capacity(BaseModel):
    """A capacity provider whose Auto Scaling group holds one type of instance."""

    model_config = ConfigDict(extra="forbid")

    provider: str = Field(description="This is the capacity provider's name.")
    instance_type: str = Field(description="Its machines are of this type, such as g5.12xlarge.")
    spot: bool = Field(default=False, description="Switch this on if its machines are spot instances.")
    limit: int = Field(
        default=2, ge=1, description="At most this many machines of the type may run, spot and on-demand together."
    )
    zones: list[str] = Field(
        default_factory=list, description="Its machines start in these zones. The default is anywhere in the region."
    )
    idle_minutes: int = Field(
        default=SCALE_IN_MINUTES, ge=0, description="A machine is kept for this many minutes after its last job."
    )
    disk_gib: int | None = Field(
        default=None, description="Each machine has a disk of this many GiB, unless its instance storage is larger."
    )


def quota_of(catalog: Catalog, group: Capacity, capacity: list[Capacity]) -> tuple[int, str | None]:
    """Return how many of the group's machines may run, and advice if the quota is too small for all that share it."""
    code = quota_code(group.instance_type, group.spot)
    sharing = [each for each in capacity if quota_code(each.instance_type, each.spot) == code]
    wanted = sum(each.limit * (catalog.shape(each.instance_type).vcpus or 0) for each in sharing)
    return catalog.quota(catalog.shape(group.instance_type).model_copy(update={"spot": group.spot}), wanted)


def _disk(group: Capacity, local_mib: int | None) -> dict[str, int | None]:
    if group.disk_gib is None:
        return {"disk_mib": None}
    if local_mib and local_mib > group.disk_gib * 1024:
        return {"disk_mib": local_mib - _SYSTEM_MIB, "disk_mib_per_second": _NVME_MIB_PER_SECOND}
    return {"disk_mib": group.disk_gib * 1024 - _SYSTEM_MIB}


def scaling_offers(catalog: Catalog, capacity: list[Capacity]) -> list[Offer]:
    offers = []
    for group in capacity:
        offer = catalog.offer(group.instance_type, group.spot, group.zones)
        allowed = group.limit
        advice = None
        with suppress(TargetError):  # `target check` reports a quota that cannot be read
            allowed, advice = quota_of(catalog, group, capacity)
        known = {
            "obstacle": offer.obstacle or (None if allowed else advice),
            "most_nodes": min(group.limit, allowed or group.limit),
            "start_seconds": _PULL_SECONDS,
            "idle_seconds": min(group.limit, _MACHINES_FROM_ZERO) * (_BOOT_SECONDS + 60 * group.idle_minutes),
            "placement": {"provider": group.provider},
        }
        offers.append(offer.model_copy(update=known | _disk(group, offer.disk_mib)))
    return offers


def registered(aws: Aws, cluster: str, *statuses: str) -> list[dict[str, Any]]:
    """The cluster's container instances."""
    arns = []
    for status in statuses:
        arns += aws.items("ecs", "list_container_instances", "containerInstanceArns", cluster=cluster, status=status)
    batches = (arns[start : start + 100] for start in range(0, len(arns), 100))
    answers = (aws.call("ecs", "describe_container_instances", cluster=cluster, containerInstances=b) for b in batches)
    return [instance for answer in answers for instance in answer["containerInstances"]]


def is_busy(member: dict[str, Any]) -> bool:
    return bool(member["runningTasksCount"] or member["pendingTasksCount"])


def instances(aws: Aws, **filters: list[str]) -> list[dict[str, Any]]:
    """EC2 instances that are being paid for."""
    filters["instance-state-name"] = ["pending", "running"]
    terms = [{"Name": name, "Values": values} for name, values in filters.items()]
    return [
        i for found in aws.items("ec2", "describe_instances", "Reservations", Filters=terms) for i in found["Instances"]
    ]


def standing_offers(catalog: Catalog, cluster: str) -> list[Offer]:
    """The instances that someone else has registered with the cluster, by type."""
    ids = [instance["ec2InstanceId"] for instance in registered(catalog.aws, cluster, "ACTIVE")]
    by_type = defaultdict(list)
    for instance in instances(catalog.aws, **{"instance-id": ids}) if ids else ():
        by_type[instance["InstanceType"], instance.get("InstanceLifecycle") == "spot"].append(instance)
    offers = []
    for (instance_type, spot), members in by_type.items():
        zones = sorted({member["Placement"]["AvailabilityZone"] for member in members})
        expression = f"ec2InstanceId in {sorted(member['InstanceId'] for member in members)}"
        offer = catalog.offer(instance_type, spot, zones)
        known = {"placement": {"constraint": expression}, "most_nodes": len(members), "disk_mib": None}
        offers.append(offer.model_copy(update=known))
    return offers


def require_room(aws: Aws, cluster: str, capacity: list[Capacity], provider: str, nodes: int = 1) -> None:
    """Each group enforces its own limit. This keeps the busy machines of a type's two groups within it together."""
    (own,) = (group for group in capacity if group.provider == provider)
    providers = {group.provider for group in capacity if group.instance_type == own.instance_type}
    machines = [m for m in registered(aws, cluster, "ACTIVE") if is_busy(m)]
    busy = [m["capacityProviderName"] for m in machines if m.get("capacityProviderName") in providers]
    if set(busy) - {provider} and len(busy) + nodes > own.limit:
        raise NoCapacity(f"The limit of {own.limit} x {own.instance_type} is in use.")
