"""The Slurm target."""

import shlex
import sys
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.fields import Text
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.targets.allocation import Request
from prefect_finetune.targets.base import finding
from prefect_finetune.targets.cluster.block import LoginTarget
from prefect_finetune.targets.cluster.output import probing
from prefect_finetune.targets.slurm.allocation import Cluster, SlurmAllocation

Words = Annotated[list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)]


class SlurmTarget(LoginTarget):
    """Train as a Slurm job. The coordinator runs on a login node, or reaches one through SSH."""

    _block_type_name = "Finetune Slurm Target"
    _block_type_slug = "finetune-slurm-target"
    backend = "slurm"

    login_host: str | None = Field(
        default=None,
        description="Submit jobs on this host, given as [USER@]HOST[:PORT]. By default they are submitted here.",
    )
    partition: Text | None = Field(
        default=None, description="Submit jobs to this partition. The default is the cluster's."
    )
    account: Text | None = Field(default=None, description="Charge jobs to this account.")
    qos: Text | None = Field(default=None, description="Ask for this quality of service.")
    time_limit: Text | None = Field(
        default=None,
        description="One Slurm job may take this long, such as 4:00:00. A longer run continues in a new job.",
    )
    warning_seconds: int = Field(
        default=180,
        ge=1,
        le=65535,
        description="A job saves a checkpoint and stops this many seconds before its time limit.",
    )
    memory: Text | None = Field(
        default=None, description="Ask for this much RAM on each node, such as 200G. The default is the cluster's."
    )
    cpus_per_process: int | None = Field(
        default=None,
        ge=1,
        description="Ask for this many CPUs for each process. By default, a job gets the same share of a node's "
        "CPUs as of its GPUs.",
    )
    extra_flags: Words = Field(
        default_factory=list, description="Pass these further options to sbatch, such as --constraint=ib."
    )
    launcher: Literal["srun", "mpirun"] = Field(
        default="srun", description="This program starts one process on each node."
    )
    mpirun_arguments: Words = Field(
        default_factory=list, description="Pass these further arguments to Open MPI's mpirun."
    )
    python: str | None = Field(
        default=None,
        description="Use this interpreter on the nodes. It must have this version of prefect-finetune. The default "
        "is the coordinator's own, or python if you set login_host or setup.",
    )
    log_folder: str = Field(
        default="~/.prefect-finetune/logs",
        description="Slurm writes its logs into this folder, which the nodes must share with the login node.",
    )

    @property
    def cluster(self) -> Cluster:
        options = {"partition": self.partition, "account": self.account, "qos": self.qos}
        return Cluster(
            shell=self.shell(self.login_host),
            python=self.python or ("python" if self.login_host or self.setup else sys.executable),
            log_folder=self.log_folder,
            setup=self.setup,
            options={**options, "time": self.time_limit, "mem": self.memory},
            extra_flags=self.extra_flags,
            cpus_per_process=self.cpus_per_process,
            warning_seconds=self.warning_seconds,
            mpirun=self.mpirun_arguments if self.launcher == "mpirun" else None,
            uses_gpus=bool(self.gpus_per_node),
        )

    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]:
        known = {"scheduler_names_gpus": True, "notice_seconds": self.warning_seconds}
        return [offer.model_copy(update=known) for offer in super().offers(compute, store)]

    def start(self, request: Request, store: FinetuneStore) -> SlurmAllocation:
        allocation = self.find(request, store)
        allocation.submit()
        return allocation

    def find(self, request: Request, store: FinetuneStore) -> SlurmAllocation:
        return SlurmAllocation(self.cluster, request)

    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        # A run learns the same from sbatch, and has rented nothing by then.
        found = [finding("partition", self.cluster.check_partition)] if thorough else []
        if found and found[0].status == "ok":
            with probing(store.opened) as token:
                found.append(finding("log folder", self.cluster.check_log_folder))
                found.append(finding("nodes", lambda: self.cluster.check_nodes(self.request(token, store))))
        return found
