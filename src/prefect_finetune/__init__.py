"""Fine-tune Hugging Face models on your own machines, with Prefect."""

from importlib import import_module
from typing import Any

from prefect_finetune.targets import BLOCKS as _TARGETS

__version__ = "0.5.0"

_BLOCKS = ("FinetuneStore", "HuggingFaceCredentials", *_TARGETS.values())


# `prefect block register -m prefect_finetune` looks for the blocks here. They load on first use,
# because the engine shares this package and must not import Prefect.
def __getattr__(name: str) -> Any:
    if name in _BLOCKS:
        return getattr(import_module("prefect_finetune.blocks"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_BLOCKS]
