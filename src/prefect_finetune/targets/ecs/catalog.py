"""Shapes, prices and quotas, from AWS's own APIs. What AWS does not say stays unknown."""

import json
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from prefect_finetune.errors import TargetError
from prefect_finetune.spec.plans import Offer
from prefect_finetune.store import Store
from prefect_finetune.targets.ecs.api import Aws

_MINUTE = 60
_DAY = 86400
_SPOT_NOTICE_SECONDS = 120
_SHARE_OF_MEMORY = 0.85
"""The rest is for the system and the ECS agent. A task that asks for all of it is never placed."""

# Families, and the codes of their vCPU quotas on demand and as spot.
_QUOTAS = [
    (r"(g|gr|vt)\d", "L-DB2E81BA", "L-3819A6DF"),
    (r"p[234]", "L-417A185B", "L-7212CCBC"),
    (r"p\d", "L-417A185B", "L-C4BD4855"),
    (r"[acdhimrtz]\d", "L-1216C47A", "L-34B43A08"),
]


def quota_code(instance_type: str, spot: bool) -> str | None:
    return next((codes[spot] for family, *codes in _QUOTAS if re.match(family, instance_type)), None)


class Catalog:
    """Answers are kept in the store, if there is one, for as long as they can be trusted."""

    def __init__(self, aws: Aws, store: Store | None = None) -> None:
        self.aws = aws
        self.store = store
        self._failures: dict[str, TargetError] = {}

    def _cached(self, topic: str, name: str, seconds: float, ask: Callable[[], Any]) -> Any:
        path = f"aws/{self.aws.region}/{topic}/{name}.json"
        record = self.store.read_record(path) if self.store else None
        if record and 0 <= time.time() - record["asked"] < seconds:
            return record["answer"]
        if topic in self._failures:  # an API that is down or denied is not asked once for each machine
            raise self._failures[topic]
        try:
            answer = ask()
        except TargetError as error:
            self._failures[topic] = error
            raise
        if self.store and answer:
            self.store.write_record(path, {"asked": time.time(), "answer": answer})
        return answer

    def shape(self, instance_type: str) -> Offer:
        """The machine without a price. Its disk is the instance storage, if it has any."""

        def ask() -> dict[str, Any]:
            (found,) = self.aws.items("ec2", "describe_instance_types", "InstanceTypes", InstanceTypes=[instance_type])
            gpus = [gpu for gpu in found.get("GpuInfo", {}).get("Gpus", []) if gpu["Manufacturer"] == "NVIDIA"]
            on_x86 = "x86_64" in found["ProcessorInfo"]["SupportedArchitectures"]
            local = found.get("InstanceStorageInfo", {})
            return {
                "disk_mib": local["TotalSizeInGB"] * 10**9 // 2**20 if local.get("NvmeSupport") == "required" else None,
                "gpus": sum(gpu["Count"] for gpu in gpus),
                "gpu": gpus[0]["Name"] if gpus else None,
                "gpu_memory_mib": gpus[0]["MemoryInfo"]["SizeInMiB"] if gpus else None,
                "vcpus": found["VCpuInfo"]["DefaultVCpus"],
                "memory_mib": found["MemoryInfo"]["SizeInMiB"],
                "obstacle": None if on_x86 else "its processor is not x86-64, which the image is built for",
            }

        shape = self._cached("shapes", instance_type, 7 * _DAY, ask)
        return Offer(instance=instance_type, reservable_mib=int(shape["memory_mib"] * _SHARE_OF_MEMORY), **shape)

    def zones(self, instance_type: str) -> list[str]:
        filters = [{"Name": "instance-type", "Values": [instance_type]}]
        found = self.aws.items(
            "ec2",
            "describe_instance_type_offerings",
            "InstanceTypeOfferings",
            LocationType="availability-zone",
            Filters=filters,
        )
        # Local and Wavelength Zones have longer names, and prices of their own.
        return sorted({entry["Location"] for entry in found if entry["Location"][:-1] == self.aws.region})

    def _on_demand(self, instance_type: str) -> list[float]:
        terms = {
            "instanceType": instance_type,
            "regionCode": self.aws.region,
            "operatingSystem": "Linux",
            "tenancy": "Shared",
            "capacitystatus": "Used",
            "operation": "RunInstances",  # leaves out licensed software, and Capacity Blocks, which are listed at $0
        }
        filters = [{"Type": "TERM_MATCH", "Field": name, "Value": value} for name, value in terms.items()]
        products = self.aws.items("pricing", "get_products", "PriceList", ServiceCode="AmazonEC2", Filters=filters)
        rates = [
            float(rate["pricePerUnit"].get("USD", 0))
            for product in map(json.loads, products)
            for term in product.get("terms", {}).get("OnDemand", {}).values()
            for rate in term["priceDimensions"].values()
            if rate["unit"] == "Hrs"
        ]
        return sorted({rate for rate in rates if rate > 0})

    def _spot(self, instance_type: str) -> dict[str, float]:
        history = self.aws.items(
            "ec2",
            "describe_spot_price_history",
            "SpotPriceHistory",
            InstanceTypes=[instance_type],
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.now(UTC),  # gives each zone's price in force
        )
        return {e["AvailabilityZone"]: float(e["SpotPrice"]) for e in sorted(history, key=lambda e: e["Timestamp"])}

    def offer(self, instance_type: str, spot: bool, zones: list[str]) -> Offer:
        """The machine with its price. The zone is AWS's choice, so the dearest one counts."""
        prices: list[float] = []
        try:
            if spot:
                by_zone = self._cached("spot", instance_type, 10 * _MINUTE, lambda: self._spot(instance_type))
                prices = [price for zone, price in by_zone.items() if zone in zones or not zones]
            else:
                prices = self._cached("on-demand", instance_type, _DAY, lambda: self._on_demand(instance_type))
            cause = None if prices else f"AWS lists no price for it in {self.aws.region}"
        except TargetError as error:
            cause = str(error).rstrip(".")
        known = {"spot": spot, "zones": zones, "price": max(prices, default=None), "unpriced_because": cause}
        notice = {"notice_seconds": _SPOT_NOTICE_SECONDS if spot else None}
        return self.shape(instance_type).model_copy(update=known | notice)

    def quota(self, offer: Offer, wanted: int) -> tuple[int, str | None]:
        """Return how many such machines the account may start, and what to do if that is under `wanted` vCPUs."""
        code = quota_code(offer.instance, bool(offer.spot))
        if code is None:
            raise TargetError(f"The quota of {offer.instance} is not known to this version.")
        # Not kept: a quota that has just been raised should count at once.
        quota = self.aws.call("service-quotas", "get_service_quota", ServiceCode="ec2", QuotaCode=code)["Quota"]
        advice = (
            f'the quota "{quota["QuotaName"]}" is {quota["Value"]:g} vCPUs, one machine has {offer.vcpus}, and the '
            f"target's limits need {wanted}; ask for more with `aws service-quotas request-service-quota-increase "
            f"--region {self.aws.region} --service-code ec2 --quota-code {code} --desired-value {wanted}`"
        )
        return int(quota["Value"] // (offer.vcpus or 1)), advice if quota["Value"] < wanted else None
