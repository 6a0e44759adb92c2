"""SkyPilot's price lists as offers."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prefect_finetune.keys import digest
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.plans import Offer, is_gpu
from prefect_finetune.store import Store
from prefect_finetune.targets.sky.command import Sky

SLURM = "slurm"
_KEPT_SECONDS = 3600
_REGIONS_TRIED = 2
_ONE_NODE = ("runpod", "vast")

# The lists give some clouds' GPU memory for a card and others' for a machine. The first name that matches counts,
# and a cloud's other accelerators are left out, since torch's default build does not run on them.
_GPU_GIB = {"A100 80GB": 80, "A100": 40, "H100": 79, "H200": 140, "B200": 179, "L40S": 44, "L40": 44, "A40": 44}
_GPU_GIB |= {"A10G": 22, "A10": 22, "L4": 22, "T4": 15, "A6000": 47, "A5000": 23, "A4000": 15, "RTX 6000 Ada": 47}
_GPU_GIB |= {"RTX 3090": 23, "RTX 4090": 23, "RTX 5090": 31}


def read_catalog(sky: Sky, store: Store, afresh: bool = False) -> dict[str, list[Offer]]:
    """Return the offers of each cloud that is enabled. Asking takes long, so the answer is kept in the store."""
    path = f"sky/catalogs/{digest([sky.program, sky.clouds])[:12]}.json"
    record = store.read_record(path)
    if afresh or not (record and 0 <= time.time() - record["asked"] < _KEPT_SECONDS):
        sky.require_version()
        with ThreadPoolExecutor() as pool:
            enabled = sky.enabled_clouds()
            offers = dict(zip(enabled, pool.map(lambda cloud: _ask(sky, cloud), enabled), strict=True))
        record = {"asked": time.time(), "offers": offers}
        store.write_record(path, record)
    return {cloud: [Offer(**each) for each in offers] for cloud, offers in record["offers"].items()}


def _ask(sky: Sky, cloud: str) -> list[dict[str, Any]]:
    listing = sky.ask("gpus", "list", ".", "--infra", cloud, *([] if cloud == SLURM else ["--all-regions"]))
    offers = [offer for rows in listing.values() for row in rows for offer in _offers(cloud, row)]
    unpriced = "SkyPilot lists no prices of machines without GPUs"
    offers.append(Offer(instance="CPU", cloud=cloud, gpus=0, spot=False, unpriced_because=unpriced))
    return [offer.model_dump(exclude_defaults=True) for offer in offers]


def _known(value: float | None) -> float | None:
    """The lists have NaN or zero for a figure that they lack."""
    return value if value and value > 0 else None


def _offers(cloud: str, row: dict[str, Any]) -> Iterator[Offer]:
    gpu = row["accelerator_name"]
    count = row["accelerator_count"]
    gib = next((size for name, size in _GPU_GIB.items() if is_gpu(name, gpu)), None)
    if count % 1 or "MIG" in gpu or not (gib or cloud == SLURM):
        return
    placement = {"accelerators": f"{gpu}:{count:g}"}
    if cloud == SLURM:
        unpriced = "SkyPilot's configuration has none for this Slurm cluster"
        shape = {"gpu": gpu, "gpus": count, "gpu_memory_mib": gib and gib * 1024, "price": _known(row["price"])}
        yield Offer(
            instance=placement["accelerators"],
            cloud=cloud,
            spot=False,
            unpriced_because=unpriced,
            placement=placement,
            **shape,
        )
        return
    vcpus = _known(row["cpu_count"])
    memory = _known(row["memory"])
    for spot, price in ((False, row["price"]), (True, row["spot_price"])):
        if _known(price):
            yield Offer(
                instance=row["instance_type"],
                cloud=cloud,
                region=row["region"],
                most_nodes=1 if cloud in _ONE_NODE else None,
                gpu=gpu,
                gpus=count,
                gpu_memory_mib=gib and gib * 1024,
                vcpus=vcpus and int(vcpus),
                memory_mib=memory and int(memory * 1024),
                spot=spot,
                price=round(price, 4),
                placement=placement | {"instance_type": row["instance_type"]},
            )


def may_cost_more(offer: Offer) -> str | None:
    """Say why SkyPilot may rent this machine above its listed price. Its max_hourly_cost only filters the list."""
    if offer.cloud == "vast" and not offer.spot:
        return "the list has the median of Vast's hosts, and SkyPilot takes the first that it finds"
    if offer.cloud == "aws" and offer.spot:
        return "the list has the region's cheapest zone, and SkyPilot takes any"
    return None


def shortlist(offers: list[Offer], compute: Compute) -> list[Offer]:
    """Of each cloud and GPU, keep the machines with the fewest GPUs that will do, in their cheapest regions."""
    groups: defaultdict[object, list[Offer]] = defaultdict(list)
    for offer in sorted(offers, key=lambda offer: (offer.gpus, offer.price or 0)):
        enough = (offer.gpus or 0) >= compute.gpus if compute.gpus else not offer.gpus
        if enough and (not compute.gpu_type or is_gpu(compute.gpu_type, offer.gpu or "")):
            kept = groups[offer.cloud, offer.gpu, offer.spot]
            regions = sum(each.instance == offer.instance for each in kept)
            if regions < _REGIONS_TRIED and (not kept or kept[0].gpus == offer.gpus):
                kept.append(offer)
    return [offer for kept in groups.values() for offer in kept]
