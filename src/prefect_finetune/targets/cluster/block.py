"""Targets that are reached through a login."""

import os
import re
from abc import ABC
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SecretStr

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.plans import Offer
from prefect_finetune.targets.allocation import Request
from prefect_finetune.targets.base import FixedPriceTarget, RemoteTarget
from prefect_finetune.targets.cluster.shell import Login, Shell

Setup = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(description="Run these shell lines first, such as `module load cuda`. They are run as given."),
]
_WEEK = 7 * 86400
_AWS_VARIABLE = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?|EC2_METADATA_DISABLED)"
)


def _store_variables(store: FinetuneStore) -> dict[str, str]:
    """A profile is a name in this machine's files, so a node gets the keys that it stands for."""
    variables = {name: value for name, value in os.environ.items() if _AWS_VARIABLE.fullmatch(name)}
    access = store.access
    if "profile_name" in access.session or {"AWS_PROFILE", "AWS_DEFAULT_PROFILE"} & os.environ.keys():
        access = access.for_another_machine(access.own_keys())
    return variables | access.to_environment()


class LoginTarget(FixedPriceTarget, RemoteTarget, ABC):
    spans_nodes = True

    setup: Setup = Field(default_factory=list)
    gpus_per_node: int = Field(
        default=1,
        ge=0,
        description="A run that does not set gpus gets this many on each node. Use 0 for a CPU cluster.",
    )
    gpu: str | None = Field(
        default=None, description="The nodes have this model of GPU, such as A100. Plans use it for their estimates."
    )
    gpu_memory_mib: int | None = Field(
        default=None, gt=0, description="One GPU has this many MiB. Plans use it to check that a job fits."
    )
    disk_gib: int | None = Field(
        default=None,
        gt=0,
        description="A node's temporary folder has this many GiB free. Plans use it to check that a job fits.",
    )
    port: int = Field(
        default=0,
        ge=0,
        le=65535,
        description="A job's nodes connect to each other on this port. With 0, any free port is used.",
    )
    user: str | None = Field(
        default=None, description="Log in as this user. The default comes from your SSH configuration."
    )
    private_key: SecretStr | None = Field(
        default=None, description="Paste the text of a private key here. The default is your own keys and agent."
    )
    known_hosts: str | None = Field(
        default=None, description="Give lines as in a known_hosts file. The default is your own file."
    )
    ssh_config: str | None = Field(
        default=None, description="Use this SSH configuration file on the coordinator's machine."
    )
    capacity_seconds: float = Field(
        default=_WEEK, gt=0, description="A job may wait this many seconds for its machines."
    )

    @property
    def default_gpus(self) -> int:
        return self.gpus_per_node

    def shell(self, host: str | None) -> Shell:
        key = self.private_key.get_secret_value() if self.private_key else None
        return Shell(host, Login(self.user, key, self.known_hosts, self.ssh_config))

    def request(self, token: str, store: FinetuneStore, **asked: Any) -> Request:
        # Nodes reach an S3 store as this process does. Its keys travel in their environment, and in no command.
        environment = (_store_variables(store) if store.bucket else {}) | self.env
        return replace(super().request(token, store, **asked), port=self.port, environment=environment)

    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]:
        disk_mib = self.disk_gib * 1024 if self.disk_gib else None
        return [self._offer(self.name, gpu=self.gpu, gpu_memory_mib=self.gpu_memory_mib, disk_mib=disk_mib)]
