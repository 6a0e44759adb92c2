"""Prefect blocks: the store, the targets and the Hub token. Importing this registers them."""

from prefect_finetune.blocks.docker import DockerTarget
from prefect_finetune.blocks.ecs import EcsTarget
from prefect_finetune.blocks.huggingface import HuggingFaceCredentials
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.blocks.targets import LocalTarget

__all__ = ["DockerTarget", "EcsTarget", "FinetuneStore", "HuggingFaceCredentials", "LocalTarget"]
