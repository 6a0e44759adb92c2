"""Targets: places that have machines, and their limits. A run's `target` parameter names one of these blocks."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import WorkerStatus
from prefect.exceptions import ObjectNotFound
from pydantic import Field, field_validator

from prefect_finetune.blocks.documents import name_of
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import FinetuneError, InputError, TargetError
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.plans import Finding, Offer, RentedMachine
from prefect_finetune.targets.allocation import Allocation, Request

_SECRET = re.compile(r"SECRET|PASSWORD|(^|_)TOKEN$|API_KEY|ACCESS_KEY|AUTH_STRING", re.IGNORECASE)
LOCAL = "local"
LOCAL_POOL = "finetune-local"


class Target(Block, ABC):
    backend: ClassVar[str]
    spans_nodes: ClassVar[bool] = False
    is_remote: ClassVar[bool] = False
    """Whether its jobs may run on other machines than the coordinator's."""

    max_gpus: int | None = Field(default=None, ge=0, description="One run may ask for at most this many GPUs.")
    egress_price: float | None = Field(
        default=None,
        ge=0,
        description="Reading a GB from the store costs a job this many dollars. The default is Amazon's price for a "
        "sky target with a store on Amazon S3, and nothing otherwise.",
    )

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Give the UI's form the fields under the manual's names: first the required ones, then this backend's own."""
        schema = super().model_json_schema(*args, **kwargs)
        inherited = [name for base in cls.__mro__ for name in inspect.get_annotations(base) if name in cls.model_fields]
        for position, name in enumerate(dict.fromkeys([*schema.get("required", ()), *inherited])):
            schema["properties"][name] |= {"title": name, "position": position}
        return schema

    @property
    def name(self) -> str:
        return name_of(self)

    @property
    def pool(self) -> str:
        """The work pool that its runs need a worker on."""
        return LOCAL_POOL

    @property
    def rents_machines(self) -> bool:
        """Whether its time is paid for."""
        return False

    @property
    def has_deepspeed(self) -> bool:
        """Whether plans may use DeepSpeed. Our image has it, and elsewhere the engine says if it is missing."""
        return True

    @property
    def default_gpus(self) -> int:
        """The GPUs of a run that names no number."""
        return 1

    @abstractmethod
    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]: ...

    @abstractmethod
    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        """Return what stands in a job's way. Every run asks; `target check` asks for the slow checks too."""

    def survey(self, execution: Execution, store: FinetuneStore) -> tuple[list[Offer], list[Finding]]:
        """Return the offers that a plan should weigh for this job, and the quick findings."""
        self.require_fit(execution)
        findings = self.check(store, thorough=False)
        offers = self.offers(execution.compute, store)
        if self.egress_price is not None:
            offers = [offer.model_copy(update={"egress_price": self.egress_price}) for offer in offers]
        return offers, findings

    def owner(self, offer: Offer) -> "Target":
        """Return the target that runs an attempt on this offer."""
        return self

    def require_usable(self) -> None:
        """Refuse, before the target is saved, a machine that lacks the programs to drive it."""

    def machines(self) -> list[RentedMachine]:
        """Return the machines that it has rented, and that `end_machines` would end."""
        return []

    def end_machines(self) -> list[str]:
        """Return the names of those that it has ended."""
        return []

    @property
    def is_default(self) -> bool:
        """Whether it takes the runs that ask for GPUs and name no target."""
        return False

    @classmethod
    def resolve_fields(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Turn what `target add` was given into field values, such as a block for its name."""
        return values

    def share(self, execution: Execution, runs: int) -> list[dict[str, str]]:
        """Return the engine's environment for each of several runs that one process makes at once."""
        return [{}] * runs

    def require_fit(self, execution: Execution) -> None:
        compute = execution.compute
        if compute.nodes > 1 and not self.spans_nodes:
            raise InputError(
                f'nodes: the target "{self.name}" is one machine. Choose one that has several, such as Slurm or ECS.'
            )
        asked = (compute.gpus or 0) * compute.nodes
        if self.max_gpus is not None and asked > self.max_gpus:
            raise InputError(
                f'gpus: target "{self.name}" allows {self.max_gpus} and the run asks for {asked}. '
                "Lower gpus, or raise the target's max_gpus."
            )

    def live_workers(self) -> str:
        with get_client(sync_client=True) as client:
            try:
                paused = client.read_work_pool(self.pool).is_paused
                workers = client.read_workers_for_work_pool(self.pool)
            except ObjectNotFound:
                paused = False
                workers = []
        if paused:
            raise TargetError(f"The work pool {self.pool} is paused. Resume it in the Prefect UI.")
        if online := [worker.name for worker in workers if worker.status == WorkerStatus.ONLINE]:
            return ", ".join(online)
        raise TargetError(f"No worker is polling the work pool {self.pool}. Start one with `prefect-finetune up`.")


class FixedPriceTarget(Target, ABC):
    """A machine that is there whether or not a job runs."""

    price_per_hour: float | None = Field(
        default=None, ge=0, description="An hour of this machine costs you this many dollars. max_cost needs it."
    )

    @property
    def rents_machines(self) -> bool:
        return bool(self.price_per_hour)

    def _offer(self, instance: str, **shape: Any) -> Offer:
        cause = f'set price_per_hour on the target "{self.name}" (0 if it is free), or use max_duration'
        return Offer(instance=instance, spot=False, price=self.price_per_hour, unpriced_because=cause, **shape)


class RemoteTarget(Target, ABC):
    """A target that lends a coordinator nodes, on which it starts `launch.node`."""

    is_remote = True

    default_for_gpus: bool = Field(default=False, description="Send runs here if they ask for GPUs and name no target.")
    env: dict[str, str] = Field(
        default_factory=dict, description="Give jobs these environment variables. Do not put secrets here."
    )
    capacity_seconds: float = Field(
        default=600, gt=0, description="Wait this many seconds for a machine before trying the next offer."
    )
    startup_seconds: float = Field(
        default=1800, gt=0, description="A machine may take this many seconds to pull the image and start the job."
    )
    silence_seconds: float = Field(
        default=120,
        ge=10,
        description="A job or its coordinator counts as dead after this many seconds without a heartbeat.",
    )
    stall_seconds: float = Field(
        default=7200, gt=0, description="A job that is alive and makes no progress is stopped after this many seconds."
    )

    @field_validator("env")
    @classmethod
    def _no_secrets(cls, env: dict[str, str]) -> dict[str, str]:
        if name := next(filter(_SECRET.search, env), None):
            raise ValueError(f"{name} looks secret, and anyone who sees a run sees these. Use a block or a reference")
        return env

    @property
    def is_default(self) -> bool:
        return self.default_for_gpus

    def request(self, token: str, store: FinetuneStore, **asked: Any) -> Request:
        return Request(token, store.uri, silence_seconds=self.silence_seconds, environment=self.env, **asked)

    @abstractmethod
    def start(self, request: Request, store: FinetuneStore) -> Allocation:
        """Ask for the nodes, and do not wait for them. `NoCapacity` means that the run should try another offer."""

    def find(self, request: Request, store: FinetuneStore) -> Allocation | None:
        """Return what a `start` that was cut short, or a dead coordinator's, has asked for. It is only released."""
        return None

    def end_strays(self, store: FinetuneStore) -> list[str]:
        """End the machines that no job has and that would not end themselves. Return their names."""
        return []


class Unknown(Exception):
    """The check could not be made."""


class Caution(Exception):
    """A job would run, and something should be mended all the same."""


def finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(check=name, status="ok", message=check())
    except Unknown as doubt:
        return Finding(check=name, status="unknown", message=str(doubt))
    except Caution as caution:
        return Finding(check=name, status="warning", message=str(caution))
    except FinetuneError as error:
        return Finding(check=name, status="failed", message=str(error))
