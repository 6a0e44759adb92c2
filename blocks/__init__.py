"""Prefect blocks: the store, the Hub token, an endpoint, and the targets, which are defined in their own folders."""

from typing import Any

from prefect_finetune.blocks.endpoint import LlmEndpoint
from prefect_finetune.blocks.huggingface import HuggingFaceCredentials
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.targets import BLOCKS, block_of

__all__ = ["FinetuneStore", "HuggingFaceCredentials", "LlmEndpoint"]
__all__ += BLOCKS.values()


def __getattr__(name: str) -> Any:
    """The targets load on first use, since they import the store's block."""
    for backend, block in BLOCKS.items():
        if block == name:
            return block_of(backend)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *BLOCKS.values()]
