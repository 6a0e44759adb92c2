"""The Slurm target."""

import shlex
import sys
from typing import Annotated, Literal

from prefect.workers.base import BaseWorker
from pydantic import BeforeValidator, Field

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.spec.fields import Text
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.targets.cluster.allocation import AllocationRequest, probing
from prefect_finetune.targets.cluster.block import LoginTarget
from prefect_finetune.targets.cluster.worker import ClusterConfiguration, ClusterResult, ClusterVariables, ClusterWorker
from prefect_finetune.targets.slurm.allocation import Cluster, SlurmAllocation

Words = Annotated[list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)]


class SlurmTarget(LoginTarget):
    """Train as a Slurm job. The pool's worker runs on a login node, or reaches one through SSH."""

    _block_type_name = "Finetune Slurm Target"
    _block_type_slug = "finetune-slurm-target"
    kind = "slurm"
    worker_type = "finetune-slurm"

    login_host: str | None = Field(
        default=None,
        description="Submit jobs on this host, given as [USER@]HOST[:PORT]. The default is the worker's own machine.",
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
        "is the worker's own, or python if you set login_host or setup.",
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

    def offers(self, store: FinetuneStore) -> list[Offer]:
        known = {"scheduler_names_gpus": True, "notice_seconds": self.warning_seconds}
        return [offer.model_copy(update=known) for offer in super().offers(store)]

    def allocation(self, request: AllocationRequest, store: FinetuneStore) -> SlurmAllocation:
        return SlurmAllocation(self.cluster, request)

    def findings(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        # Only the worker need reach Slurm, so a run leaves these to it.
        found = [self._finding("partition", self.cluster.check_partition)] if thorough else []
        if found and found[0].status == "ok":
            with probing(store.opened) as token:
                found.append(self._finding("log folder", self.cluster.check_log_folder))
                found.append(self._finding("nodes", lambda: self.cluster.check_nodes(self.request(token, store))))
        return [*found, *super().findings(store, thorough)]


class SlurmWorker(ClusterWorker, BaseWorker[ClusterConfiguration, ClusterVariables, ClusterResult]):  # type: ignore[misc]
    type = SlurmTarget.worker_type
    target_block = SlurmTarget
    job_configuration = ClusterConfiguration
    job_configuration_variables = ClusterVariables
    _display_name = "Slurm (prefect-finetune)"
    _description = "Submits prefect-finetune's jobs to Slurm, from a login node or through SSH."
