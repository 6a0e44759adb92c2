"""Prefect blocks: the store, the targets and the Hub token. Importing this registers them, and the worker types."""

from prefect_finetune.blocks import workers  # noqa: F401
from prefect_finetune.blocks.docker import DockerTarget
from prefect_finetune.blocks.ecs import EcsTarget
from prefect_finetune.blocks.huggingface import HuggingFaceCredentials
from prefect_finetune.blocks.slurm import SlurmTarget
from prefect_finetune.blocks.ssh import SshTarget
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.blocks.targets import LocalTarget

__all__ = [
    "DockerTarget",
    "EcsTarget",
    "FinetuneStore",
    "HuggingFaceCredentials",
    "LocalTarget",
    "SlurmTarget",
    "SshTarget",
]
