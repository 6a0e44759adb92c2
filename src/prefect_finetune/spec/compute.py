"""The parameters that say where and how a job runs. None of them changes its result, so none is in its key."""

from typing import Literal, Self

from pydantic import Field, model_validator

from prefect_finetune.spec.fields import Duration, Group, Text


class Compute(Group):
    """Where and how fast a job runs. None of it is in a key."""

    gpus: int | None = Field(
        None,
        ge=0,
        description="Use this many GPUs on each node, or 0 for the CPU. The default is all of this machine's, or 1 "
        "on a remote target.",
    )
    processes: int = Field(1, ge=1, description="Without a GPU, run this many processes on each node.")
    nodes: int = Field(
        1, ge=1, description="Train on this many machines together. The local and Docker targets have only one."
    )
    target: Text | None = Field(
        None,
        description="Run on the target of this name, on local, or on the cheapest of them all with cheapest. By "
        "default, a run that asks for GPUs goes to your default GPU target if you have one, and any other run is "
        "local.",
    )
    gpu_type: Text | None = Field(None, description="Use only this model of GPU, such as A100 or L4.")
    micro_batch_tokens: int = Field(
        8192, ge=1, description="One forward pass takes at most this many tokens. Lower it to save memory."
    )

    @property
    def ranks(self) -> int:
        """Over all nodes."""
        return (self.gpus or self.processes) * self.nodes

    @model_validator(mode="after")
    def _one_process_per_gpu(self) -> Self:
        if self.gpus and self.processes > 1:
            raise ValueError("processes: each GPU gets one process. Set gpus=0 or leave processes out.")
        if self.gpu_type and (self.gpus == 0 or self.processes > 1):
            raise ValueError("gpu_type: this run uses no GPU. Set gpus to 1 or more, or leave gpu_type out.")
        return self


class Sharding(Group):
    """How training is fitted into memory. None of it is in a key."""

    strategy: Literal["auto", "ddp", "fsdp", "zero2", "zero3"] = Field(
        "auto", description="The GPUs share the model in this way. auto takes the simplest way that fits in memory."
    )
    offload: Literal["auto", "none", "optimizer"] = Field(
        "auto",
        description="With zero2 or zero3, optimizer keeps the optimizer's state in RAM. auto does so only if "
        "nothing else fits.",
    )
    gradient_checkpointing: bool | None = Field(
        None,
        description="Save memory by computing activations twice. By default, it is on only if the job would not fit "
        "otherwise.",
    )

    @property
    def needs_zero(self) -> bool:
        return self.strategy.startswith("zero") or self.offload == "optimizer"

    @model_validator(mode="after")
    def _only_zero_offloads(self) -> Self:
        if self.offload == "optimizer" and self.strategy in ("ddp", "fsdp"):
            raise ValueError(f"offload: {self.strategy} does not offload. Set strategy to zero2, zero3 or auto.")
        return self


class Budget(Group):
    """What a run may rent and spend. None of it is in a key."""

    spot: Literal["auto", "only", "never"] = Field(
        "auto",
        description="Spot machines cost less, but can be taken away. auto takes the cheapest machine of either kind.",
    )
    max_price: float | None = Field(
        None, gt=0, description="Rent no machine that costs more than this many dollars an hour."
    )
    max_cost: float | None = Field(
        None, gt=0, description="Save a checkpoint and stop once the estimated cost reaches this many dollars."
    )
    max_duration: Duration | None = Field(
        None,
        description="Save a checkpoint and stop after this much time on machines, such as 90m. The default is 72h on "
        "rented machines.",
    )
    confirm: bool = Field(
        False, description="Show the estimated cost and wait for your approval before any work starts."
    )


class Checkpointing(Group):
    checkpoint_steps: int | None = Field(
        None, ge=1, description="Save a checkpoint after every this many steps, instead of on a timer."
    )
    checkpoint_seconds: float = Field(
        300, gt=0, description="Save a checkpoint after every this many seconds. The default grows if saving is slow."
    )
