"""The SSH target."""

from functools import partial

from pydantic import Field

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.fields import Names
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.targets.allocation import Request
from prefect_finetune.targets.base import finding
from prefect_finetune.targets.cluster.block import LoginTarget
from prefect_finetune.targets.cluster.output import probing
from prefect_finetune.targets.ssh.allocation import Hosts, SshAllocation


class SshTarget(LoginTarget):
    """Train on Linux machines that have no scheduler, reached through SSH."""

    _block_type_name = "Finetune SSH Target"
    _block_type_slug = "finetune-ssh-target"
    backend = "ssh"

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

    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]:
        known = {"most_nodes": len(set(self.hosts))}
        return [offer.model_copy(update=known) for offer in super().offers(compute, store)]

    def start(self, request: Request, store: FinetuneStore) -> SshAllocation:
        return SshAllocation(self._hosts, request, is_new=True)

    def find(self, request: Request, store: FinetuneStore) -> SshAllocation:
        return SshAllocation(self._hosts, request, is_new=False)

    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        if not thorough:
            return []
        hosts = self._hosts
        with probing(store.opened) as token:
            request = self.request(token, store)
            return [finding(str(shell.host), partial(hosts.check, shell, request)) for shell in hosts.shells]
