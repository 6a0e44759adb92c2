"""Kinds of training. Each has a folder here, without torch, and one of the same name in `engine/objectives`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefect_finetune.kinds.base import Kind

FOLDERS = {
    "preference": "preference",
    "tokens": "tokens",
    "embeddings": "embeddings",
    "instruct": "chat",
    "seq2seq": "seq2seq",
    "text": "classify",
}
"""By the task that a stored dataset records. A file belongs to the first kind that recognises its columns."""


def folder_of(task: str | None) -> str:
    """Any other task, such as one of GLUE's, is a classification."""
    return FOLDERS.get(str(task), FOLDERS["text"])


def kind_of(task: str | None) -> "Kind":
    kind: Kind = import_module(f"{__name__}.{folder_of(task)}.kind").KIND
    return kind


def all_kinds() -> "list[Kind]":
    return [kind_of(task) for task in FOLDERS]


def reader_of(inputs: str) -> "Kind":
    """Return the most general kind whose models predict from these."""
    return next(kind for kind in reversed(all_kinds()) if kind.inputs == inputs)


def scored_task(evaluation: dict[str, Any]) -> str:
    """Return the task of an evaluation's manifest. Up to 0.3.0 it named none, and only conversations had tokens."""
    counts_tokens = any("tokens" in figures for figures in evaluation["metrics"].values())
    return str(evaluation.get("task", "instruct" if counts_tokens else "text"))
