"""The SkyPilot target."""

import re
import time
from fnmatch import fnmatch
from typing import Any

from pydantic import Field, field_validator

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import InputError, NoCapacity, TargetError
from prefect_finetune.formatting import describe_seconds, listed
from prefect_finetune.keys import digest
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.fields import Names
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.plans import Finding, Offer, RentedMachine
from prefect_finetune.targets.allocation import Request
from prefect_finetune.targets.base import Caution, RemoteTarget, finding
from prefect_finetune.targets.claims import claim, taken
from prefect_finetune.targets.cluster.block import Setup
from prefect_finetune.targets.container import is_private
from prefect_finetune.targets.sky.allocation import SAVING_SECONDS, SkyAllocation, loss_record
from prefect_finetune.targets.sky.catalog import SLURM, may_cost_more, read_catalog, shortlist
from prefect_finetune.targets.sky.command import Sky
from prefect_finetune.targets.sky.keys import Keys, issue_keys
from prefect_finetune.targets.sky.task import MACHINES_HAVE_A_ROLE, MachineSettings

_BOOT_SECONDS = 420
"""To boot a machine and install the engine there. Assumed, not measured."""
_START_SECONDS = 30
_AVOID_SECONDS = 300
_LOST_SECONDS = 900
"""Without a heartbeat for this long, a job has no claim to its machine."""
_SLOTS = 100
_S3_EGRESS = 0.09
_S3_EGRESS_TO_AWS = 0.02
"""Dollars for a GB from Amazon S3 in the United States or Europe: to the internet, and to another region."""


class SkyTarget(RemoteTarget):
    """Train on the cheapest machine of the clouds where you have an account. SkyPilot rents it."""

    _block_type_name = "Finetune Sky Target"
    _block_type_slug = "finetune-sky-target"
    backend = "sky"
    spans_nodes = True

    clouds: Names = Field(
        min_length=1,
        description="Rent from these clouds, by SkyPilot's names, such as gcp, azure, lambda, vast or runpod.",
    )
    regions: Names = Field(
        default_factory=list, description="Rent only in these regions, given as names or as patterns such as europe-*."
    )
    idle_minutes: int = Field(
        default=5, ge=1, description="A machine waits this many minutes for another job before it removes itself."
    )
    max_hours: float = Field(
        default=12,
        gt=0,
        description="A job saves a checkpoint and stops after this many hours. A longer run continues in a new job.",
    )
    disk_gib: int = Field(default=256, ge=64, description="Each machine gets a disk of this many GiB.")
    role_arn: str | None = Field(
        default=None, description="The machines get short-lived keys of this role, which needs access to the store."
    )
    long_lived_keys: bool = Field(
        default=False,
        description="Let machines have keys that do not expire: those of their cloud, except on AWS and GCP, and "
        "those of a store that issues no others.",
    )
    python: str | None = Field(
        default=None,
        description="Use this interpreter on the machines. It must have this version of prefect-finetune. By "
        "default, one is installed.",
    )
    torch_index_url: str | None = Field(
        default=None,
        description="Machines install torch from this package index, for a build that suits an older driver.",
    )
    setup: Setup = Field(default_factory=list)
    sky_command: str = Field(
        default="sky", description="This is the path of SkyPilot's program, which has an environment of its own."
    )
    capacity_seconds: float = Field(
        default=1800,
        gt=0,
        description="If a machine is not rented and set up within this many seconds, the next offer is tried.",
    )

    @field_validator("clouds")
    @classmethod
    def _plain_names(cls, clouds: list[str]) -> list[str]:
        if odd := [cloud for cloud in clouds if not cloud.isalnum() or cloud.lower() in ("kubernetes", "k8s", "ssh")]:
            raise ValueError(
                f'"{odd[0]}" is no cloud. Regions go in regions; Kubernetes and SSH have their own targets'
            )
        return list(dict.fromkeys(cloud.lower() for cloud in clouds))

    @property
    def rents_machines(self) -> bool:
        return True

    @property
    def sky(self) -> Sky:
        return Sky(self.sky_command, self.clouds)

    @property
    def _claims(self) -> str:
        return f"sky/claims/{self.name}.json"

    def require_usable(self) -> None:
        self.sky.require_version()

    def require_fit(self, execution: Execution) -> None:
        super().require_fit(execution)
        if "wandb" in (execution.tracking.track or ()) and "WANDB_MODE" not in self.env:
            raise InputError("track: a rented machine gets no key for wandb. Use tensorboard.")

    def _clusters(self) -> dict[str, dict[str, Any]]:
        """SkyPilot's clusters for this target, as the clouds have them now."""
        records = self.sky.clusters(f"finetune-{self.name}-*")
        return {
            each["name"]: each for each in records if re.fullmatch(rf"finetune-{self.name}-\w{{6}}-\d+", each["name"])
        }

    def _stem(self, offer: Offer, nodes: int, store: FinetuneStore) -> str:
        """Machines that can stand in for each other have names that differ only in a last number."""
        shape = [offer.cloud, offer.region, offer.instance, offer.gpu, offer.gpus, offer.spot, nodes, self.disk_gib]
        return f"finetune-{self.name}-{digest([*shape, store.uri])[:6]}"

    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]:
        on_amazon = bool(store.bucket) and not store.access.own_endpoint
        offers = []
        for cloud, listing in read_catalog(self.sky, store.opened).items():
            egress = (_S3_EGRESS_TO_AWS if cloud == "aws" else _S3_EGRESS) if on_amazon else 0
            known = {"egress_price": egress if store.bucket else None, "disk_mib": self.disk_gib * 1024}
            known |= {"start_seconds": _START_SECONDS, "idle_seconds": _BOOT_SECONDS + 60 * self.idle_minutes}
            for offer in listing:
                if (
                    not self.regions
                    or cloud == SLURM
                    or any(fnmatch(str(offer.region).lower(), r.lower()) for r in self.regions)
                ):
                    own = {"qualifier": f"{cloud} {offer.region or ''}".strip(), "may_cost_more": may_cost_more(offer)}
                    offers.append(offer.model_copy(update=known | own))
        return offers

    def survey(self, execution: Execution, store: FinetuneStore) -> tuple[list[Offer], list[Finding]]:
        offers, findings = super().survey(execution, store)
        compute = execution.compute
        offers = [each for each in offers if self.max_gpus is None or (each.gpus or 0) * compute.nodes <= self.max_gpus]
        busy = taken(store.opened, self._claims)
        idle = [name for name, each in self._clusters().items() if each["status"] == "UP" and name not in busy]
        by_stem = {self._stem(offer, compute.nodes, store): offer for offer in offers} if idle else {}
        stems = {name: name.rpartition("-")[0] for name in idle}
        warm = [self._warm(by_stem[stem], name) for name, stem in stems.items() if stem in by_stem]
        fresh = shortlist(offers, compute)
        if not fresh and findings[0].status != "failed":  # of the clouds
            gpus = listed(sorted({offer.gpu for offer in offers if offer.gpu}), most=30) or "none"
            raise InputError(
                f'No machine of the target "{self.name}" has {compute.gpus} x {compute.gpu_type or "GPU"} within its '
                f"regions and max_gpus. Its GPUs are: {gpus}."
            )
        return [*warm, *fresh], findings

    def _warm(self, offer: Offer, cluster: str) -> Offer:
        idle = {"warm": True, "idle_seconds": 60 * self.idle_minutes, "qualifier": f"the idle {offer.qualifier}"}
        return offer.model_copy(update=idle | {"placement": offer.placement | {"cluster": cluster}})

    def reserve(self, request: Request, store: FinetuneStore) -> Request:
        """Return the request with a cluster's name that no other attempt has."""
        offer = request.offer
        stem = self._stem(offer, request.compute.nodes, store)
        names = [offer.placement["cluster"]] if offer.warm else [f"{stem}-{slot}" for slot in range(_SLOTS)]
        lost = store.opened.read_record(loss_record({"cluster": names[0]}))
        if lost and time.time() - lost["at"] < _AVOID_SECONDS:
            raise NoCapacity(f"A machine like {offer.name} has just been taken away.")
        claimed = claim(store.opened, self._claims, request, names)
        if not claimed:
            raise NoCapacity(f"Another job has taken {offer.name}.")
        terms = {name: str(value) for name, value in (("spot", offer.spot), ("price", offer.price)) if value}
        return request.placed(cluster=claimed[0], infra="/".join(filter(None, [offer.cloud, offer.region])), **terms)

    def _keys(self, store: FinetuneStore) -> Keys | None:
        seconds = 3600 * self.max_hours + SAVING_SECONDS
        return issue_keys(store, self.role_arn, seconds, self.long_lived_keys) if store.bucket else None

    @property
    def settings(self) -> MachineSettings:
        seconds = 3600 * self.max_hours
        return MachineSettings(self.idle_minutes, self.disk_gib, self.python, self.torch_index_url, self.setup, seconds)

    def start(self, request: Request, store: FinetuneStore) -> SkyAllocation:
        return SkyAllocation(self.sky, self.reserve(request, store), store.opened, self.settings, self._keys(store))

    def machines(self) -> list[RentedMachine]:
        clusters = self._clusters()
        costs = {each["cluster_hash"]: each for each in (self.sky.ask("cost-report") if clusters else [])}
        return [
            RentedMachine(
                target=self.name,
                name=name,
                cloud=str(each["cloud"]).lower(),
                region=each["region"] or "",
                machine=each["resources_str"] or "",
                status=each["status"].lower(),
                seconds=costs[each["cluster_hash"]]["duration"],
                estimated_dollars=round(costs[each["cluster_hash"]]["total_cost"], 4),
            )
            for name, each in clusters.items()
        ]

    def end_machines(self) -> list[str]:
        if names := list(self._clusters()):
            self.sky.end(names)
        return names

    def end_strays(self, store: FinetuneStore) -> list[str]:
        """SkyPilot sets a machine's timer only after setting it up, and clears it if the machine seems unwell."""
        in_use = taken(store.opened, self._claims, since=time.time() - _LOST_SECONDS)
        given_up = time.time() - self.capacity_seconds  # by any run that waited for it, whatever its store
        strays = [
            name
            for name, cluster in self._clusters().items()
            if cluster["autostop"] < 0 and cluster["launched_at"] < given_up and name not in in_use
        ]
        if strays:
            self.sky.end(strays)
        return strays

    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        def clouds() -> str:
            need_keys = [cloud for cloud in self.clouds if cloud not in (*MACHINES_HAVE_A_ROLE, SLURM)]
            if need_keys and not self.long_lived_keys:
                raise TargetError(
                    f"A machine needs your key of {' and '.join(need_keys)} to remove itself, and that key does not "
                    f"expire. To allow that, run `prefect-finetune target add sky {self.name} -p long_lived_keys=true`."
                )
            enabled = list(read_catalog(self.sky, store.opened, afresh=thorough))
            if others := " ".join(cloud for cloud in self.clouds if cloud not in enabled):
                raise (Caution if enabled else TargetError)(
                    f"SkyPilot cannot use {others}. `sky check {others}` says why. "
                    f"Once that is mended, run `prefect-finetune target check {self.name}`."
                )
            return ", ".join(enabled)

        def store_from_a_job() -> str:
            endpoint = store.access.own_endpoint if store.bucket else None
            if self.clouds != [SLURM] and (not store.bucket or (endpoint and is_private(endpoint))):
                raise TargetError(
                    f"A rented machine cannot reach {endpoint or store.uri}. Use a store on a public S3 server."
                )
            keys = self._keys(store)
            if not keys:
                return "the nodes must share its folder"
            if endpoint and not self.role_arn:
                return "the store's own keys"
            return f"keys for its folder alone, which last {describe_seconds(round(keys.expiry - time.time(), -2))}"

        return [finding("clouds", clouds), finding("store from a job", store_from_a_job)]
