"""Machines that could do a job, what each would cost, and what a run has tried."""

import math
import re
from typing import Literal

from pydantic import Field

from prefect_finetune.errors import MachineLost
from prefect_finetune.formatting import counted, describe_dollars, describe_mib, describe_seconds
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.references import Record
from prefect_finetune.spec.workload import Workload


class Offer(Record):
    """One kind of machine on a target. None means unknown."""

    instance: str
    target: str | None = None
    """Whose it is, in a plan of several targets."""
    cloud: str | None = None
    region: str | None = None
    qualifier: str = ""
    """What tells it from other offers of this instance."""
    warm: bool = False
    """Whether it is a machine that is already paid for, and has no job."""
    nodes: int = 1
    """How many of them the job takes. The sizes and the price are those of one."""
    most_nodes: int | None = None
    zones: list[str] = Field(default_factory=list)
    gpus: int | None = None
    gpu: str | None = None
    gpu_memory_mib: int | None = None
    """Of one GPU."""
    scheduler_names_gpus: bool = Field(False, exclude=True)
    """Whether `gpu_type` is for the scheduler to judge, since a site has names of its own."""
    vcpus: int | None = None
    memory_mib: int | None = None
    reservable_mib: int | None = None
    """Where jobs share a machine: the RAM that they divide as they do its GPUs."""
    disk_mib: int | None = None
    """Free for a job's files."""
    disk_mib_per_second: int = Field(500, exclude=True)
    """Assumed, where the target knows no better."""
    notice_seconds: float | None = None
    """How long before it is taken away a job is told."""
    cpu_bf16: bool = False
    spot: bool | None = None
    price: float | None = None
    """Dollars per hour. Where it differs by zone, the highest."""
    unpriced_because: str | None = None
    may_cost_more: str | None = Field(None, exclude=True)
    """Why the price is no upper limit, if it is not."""
    egress_price: float | None = None
    """Dollars for each GB that it reads from the store, where that is counted."""
    start_seconds: float = 0
    """From having a machine to running the job's code."""
    idle_seconds: float = 0
    """Machine time that is billed outside the job: booting, and waiting to be scaled in."""
    obstacle: str | None = None
    """Why the machine cannot be had at all."""
    placement: dict[str, str] = Field(default_factory=dict)
    """How the target asks for this machine."""

    @property
    def name(self) -> str:
        name = f"{self.nodes} x {self.instance}" if self.nodes > 1 else self.instance
        return f"{self.qualifier} {name}{' (spot)' if self.spot else ''}".strip()

    def share(self, gpus: int) -> float:
        """The part of the machine that a job with so many GPUs reserves."""
        return gpus / self.gpus if gpus and self.gpus else 1

    def ram_mib(self, gpus: int) -> int | None:
        """The RAM that a job with so many GPUs can use."""
        return int(self.reservable_mib * self.share(gpus)) if self.reservable_mib else self.memory_mib

    @property
    def transfer_dollars(self) -> float:
        """What a job pays to read the store, where that is known."""
        return 0

    def dollars(self, seconds: float) -> float | None:
        return None if self.price is None else self.nodes * self.price * seconds / 3600


class Memory(Record):
    """An estimate, in MiB."""

    parts: dict[str, int]
    """Of one GPU or, where there is none, one process."""
    total_mib: int
    ram_mib: int
    """Of the machine."""


class Layout(Record):
    """How a job is fitted onto a machine."""

    strategy: str
    precision: str
    micro_batch_tokens: int
    offload: str = "none"
    gradient_checkpointing: bool = False
    replicas: int = 1
    """With FSDP, the groups of ranks that each hold the whole model between them: 1, or one for each node."""
    reduces_once: bool = False
    """With FSDP, whether ranks keep whole gradients until a step's last micro-batch."""
    memory: Memory | None = None

    @property
    def splits_weights(self) -> bool:
        return self.strategy in ("fsdp", "zero3")

    def __str__(self) -> str:
        parts = [self.strategy, self.precision]
        if self.replicas > 1:
            parts.append("sharded within each node")
        if self.reduces_once:
            parts.append("gradients reduced once a step")
        if self.offload != "none":
            parts.append("optimizer offloaded")
        if self.gradient_checkpointing:
            parts.append("gradient checkpointing")
        return ", ".join([*parts, f"up to {self.micro_batch_tokens:,} tokens at a time"])


class Quote(Offer):
    """An offer that fits a job, with estimates for that job."""

    layout: Layout | None = None
    disk_needed_mib: int | None = None
    save_seconds: float | None = None
    """For one checkpoint to be written and uploaded."""
    transfer_mib: int = 0
    """What the job reads from the store."""
    estimated_seconds: float | None = None
    estimated_dollars: float | None = None
    basis: str = ""

    @property
    def transfer_dollars(self) -> float:
        return (self.egress_price or 0) * self.transfer_mib * 2**20 / 1e9


class RentedMachine(Record):
    """A machine that is being paid for."""

    target: str
    name: str
    cloud: str
    region: str
    machine: str
    status: str
    seconds: float
    estimated_dollars: float


class Finding(Record):
    """The outcome of one check of the data, the model or a target."""

    check: str
    status: Literal["ok", "warning", "failed", "unknown"]
    message: str


class Plan(Record):
    target: str
    gpus: int
    nodes: int = 1
    cached: dict[str, bool]
    steps: int | None = None
    """Training steps still to take."""
    resumes_from_step: int | None = None
    workload: Workload | None = None
    resumes_from_row: int | None = None
    memory: Memory | None = None
    """On the first offer."""
    offers: list[Quote] = Field(default_factory=list)
    """Cheapest first."""
    rejected: dict[str, str] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    checks: list[Finding] = Field(default_factory=list)
    """Of the data and the model."""
    findings: list[Finding] = Field(default_factory=list)
    """Of the target."""

    @property
    def has_work(self) -> bool:
        return not is_done(self.cached)


class Attempt(Record):
    offer: Offer
    micro_batch_tokens: int
    flow_run: str | None = None
    waited: float = 0
    """Seconds without a machine."""
    seconds: float = 0
    """Seconds on a machine."""
    ended: str = "Completed"
    """Or the kind of error."""
    reason: str = ""
    checkpoint_step: int = 0
    """The newest checkpoint when it ended; in a prediction, the rows that are done."""
    stored: list[str] = Field(default_factory=list)
    """What the store had when it failed, by the names in a plan's `cached`."""

    @property
    def progress(self) -> tuple[int, int]:
        """Storing an output removes its checkpoints, so outputs count first."""
        return len(self.stored), self.checkpoint_step


class Spend(Record):
    machine_seconds: float
    gpu_seconds: float
    estimated_dollars: float | None


def dollars_of(attempts: list[Attempt], upcoming: Offer | None = None) -> float | None:
    """Each kind of machine that ran is charged its idle time once, and again after each loss of it.

    Every attempt reads the store afresh.
    """
    costs = []
    warm = None
    for attempt in attempts:
        if attempt.seconds:
            idle = 0 if attempt.offer == warm else attempt.offer.idle_seconds
            costs += [attempt.offer.dollars(attempt.seconds + idle), attempt.offer.transfer_dollars]
            warm = None if attempt.ended == MachineLost.__name__ else attempt.offer
    if upcoming:
        costs += [0 if upcoming == warm else upcoming.dollars(upcoming.idle_seconds), upcoming.transfer_dollars]
    return None if None in costs else math.fsum(cost or 0 for cost in costs)


def spend_of(attempts: list[Attempt], compute: Compute) -> Spend:
    seconds = math.fsum(attempt.seconds for attempt in attempts)
    dollars = dollars_of(attempts)
    return Spend(
        machine_seconds=round(seconds, 1),
        gpu_seconds=round(seconds * (compute.gpus or 0) * compute.nodes, 1),
        estimated_dollars=None if dollars is None else round(dollars, 4),
    )


def is_done(cached: dict[str, bool]) -> bool:
    """Whether the store has all that would take a machine. A self-test has no outputs, and is never done."""
    outputs = [is_there for name, is_there in cached.items() if name != "dataset"]
    return bool(outputs) and all(outputs)


def is_gpu(wanted: str, name: str) -> bool:
    """Whether `name` holds the words of `wanted`: A100 is in "NVIDIA A100-SXM4", and L4 is not in "L40S"."""
    words, within = (set(re.findall(r"[rg]tx|[a-z0-9]+", text.lower())) for text in (wanted, name))
    return bool(words) and words <= within


def describe_spend(spend: Spend, attempts: int | None = None) -> str:
    dollars = spend.estimated_dollars
    return ("" if attempts is None else f"{counted(attempts, 'attempt')}, ") + (
        f"{describe_seconds(spend.machine_seconds)} on machines, "
        f"{describe_seconds(spend.gpu_seconds)} of GPU time, "
        + ("at an unknown price" if dollars is None else f"an estimated {describe_dollars(dollars)}")
    )


def describe_parts(memory: Memory) -> str:
    return ", ".join(f"{name} {describe_mib(size)}" for name, size in memory.parts.items())


def describe_rejected(plan: Plan, prefix: str = "", most: int = 16) -> list[str]:
    lines = [f"{prefix}{name}: {reason}" for name, reason in plan.rejected.items()]
    return lines if len(lines) <= most else [*lines[:most], f"`plan --json` has {len(lines) - most} more such machines"]
