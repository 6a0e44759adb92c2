"""The SSH target."""

from functools import partial

from prefect.workers.base import BaseWorker
from pydantic import Field

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.spec.fields import Names
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.targets.cluster.allocation import AllocationRequest, probing
from prefect_finetune.targets.cluster.block import LoginTarget
from prefect_finetune.targets.cluster.worker import ClusterConfiguration, ClusterResult, ClusterVariables, ClusterWorker
from prefect_finetune.targets.ssh.allocation import Hosts, SshAllocation


class SshTarget(LoginTarget):
    """Train on Linux machines that have no scheduler, reached through SSH."""

    _block_type_name = "Finetune SSH Target"
    _block_type_slug = "finetune-ssh-target"
    kind = "ssh"
    worker_type = "finetune-ssh"

    hosts: Names = Field(
        min_length=1, description="Give each host as [USER@]HOST[:PORT], or by its name in your SSH configuration."
    )
    python: str | None = Field(
        default=None,
        description="Use this interpreter on the hosts. It must have this version of prefect-finetune. By default, "
        "one is installed on first use.",
    )
    folder: str = Field(
        default="~/.prefect-finetune", description="The environment and the logs go into this folder on each host."
    )
    torch_index_url: str | None = Field(
        default=None,
        description="Hosts install torch from this package index, for a build that suits an older driver or GPU.",
    )

    @property
    def _hosts(self) -> Hosts:
        shells = list(map(self.shell, dict.fromkeys(self.hosts)))
        return Hosts(shells, self.folder.rstrip("/"), self.python, self.setup, self.torch_index_url)

    def allocation(self, request: AllocationRequest, store: FinetuneStore) -> SshAllocation:
        return SshAllocation(self._hosts, request)

    def offers(self, store: FinetuneStore) -> list[Offer]:
        return [offer.model_copy(update={"most_nodes": len(set(self.hosts))}) for offer in super().offers(store)]

    def findings(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        hosts, found = self._hosts, []
        if thorough:
            with probing(store.opened) as token:
                request = self.request(token, store)
                found = [self._finding(str(shell.host), partial(hosts.check, shell, request)) for shell in hosts.shells]
        return [*found, *super().findings(store, thorough)]


class SshWorker(ClusterWorker, BaseWorker[ClusterConfiguration, ClusterVariables, ClusterResult]):  # type: ignore[misc]
    type = SshTarget.worker_type
    target_block = SshTarget
    job_configuration = ClusterConfiguration
    job_configuration_variables = ClusterVariables
    _display_name = "SSH (prefect-finetune)"
    _description = "Runs prefect-finetune's jobs on machines that have no scheduler."
