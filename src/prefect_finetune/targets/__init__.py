"""Where jobs run. Each backend is a folder, whose `block` module defines its Prefect block."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prefect_finetune.targets.base import Target

BLOCKS = {
    "local": "LocalTarget",
    "docker": "DockerTarget",
    "ecs": "EcsTarget",
    "slurm": "SlurmTarget",
    "ssh": "SshTarget",
    "sky": "SkyTarget",
    "kubernetes": "KubernetesTarget",
}
"""The name of each folder's block. The command line, the workers and the contract tests all go by this."""


def block_of(backend: str) -> "type[Target]":
    block: type[Target] = getattr(import_module(f"{__name__}.{backend}.block"), BLOCKS[backend])
    return block
