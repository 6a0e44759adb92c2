"""Machines that could do a job, what each would cost, and what a run has tried."""

import re
from datetime import timedelta
from typing import Literal

from pydantic import Field

from prefect_finetune.spec.references import Record, Workload


class Offer(Record):
    """One kind of machine on a target. None means unknown."""

    instance: str
    zones: list[str] = Field(default_factory=list)
    gpus: int | None = None
    gpu: str | None = None
    gpu_memory_mib: int | None = None
    """Of one GPU."""
    vcpus: int | None = None
    memory_mib: int | None = None
    spot: bool | None = None
    price: float | None = None
    """Dollars per hour. Where it differs by zone, the highest."""
    unpriced_because: str | None = None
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
        return self.instance + (" (spot)" if self.spot else "")

    def dollars(self, seconds: float) -> float | None:
        return None if self.price is None else self.price * seconds / 3600


class Quote(Offer):
    """An offer that fits a job, with estimates for that job."""

    estimated_seconds: float | None = None
    estimated_dollars: float | None = None
    basis: str = ""


class Finding(Record):
    """The outcome of one check of the data, the model or a target."""

    check: str
    status: Literal["ok", "warning", "failed", "unknown"]
    message: str


class Plan(Record):
    target: str
    gpus: int
    cached: dict[str, bool]
    steps: int | None = None
    """Training steps still to take."""
    resumes_from_step: int | None = None
    workload: Workload | None = None
    least_gpu_memory_mib: int | None = None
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
        return not self.cached["evaluation"]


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
    """The newest checkpoint when it ended."""


class Spend(Record):
    machine_seconds: float
    gpu_seconds: float
    estimated_dollars: float | None


def is_gpu(wanted: str, name: str) -> bool:
    """Whether `name` holds the words of `wanted`: A100 is in "NVIDIA A100-SXM4", and L4 is not in "L40S"."""
    words, within = (set(re.findall(r"[a-z0-9]+", text.lower())) for text in (wanted, name))
    return bool(words) and words <= within


def describe_seconds(seconds: float | None) -> str:
    return "unknown" if seconds is None else str(timedelta(seconds=round(seconds)))


def describe_dollars(dollars: float | None) -> str:
    return "unknown" if dollars is None else f"${dollars:,.3f}" if 0 < dollars < 0.1 else f"${dollars:,.2f}"
