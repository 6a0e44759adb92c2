"""The registry of the kinds of training. All that is a kind's own is in its folder."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, cast

from pydantic import create_model

from prefect_finetune.errors import InputError
from prefect_finetune.kinds import chat, classify, distill, embeddings, grpo, preference, seq2seq, tokens
from prefect_finetune.kinds.parts import Parts
from prefect_finetune.spec.fields import Group, GroupT

if TYPE_CHECKING:
    from prefect_finetune.kinds.base import Kind
    from prefect_finetune.spec.forms import FinetuneParameters

REGISTRY = (
    distill.PARTS,
    grpo.PARTS,
    preference.PARTS,
    tokens.PARTS,
    embeddings.PARTS,
    chat.PARTS,
    seq2seq.PARTS,
    classify.PARTS,
)
"""From the most particular to the most general. A file belongs to the first kind that recognises its columns."""


def parts_of(task: str) -> Parts:
    """`task` is what a stored dataset or model records, or a value of the parameter `kind`."""
    for parts in REGISTRY:
        if task in (parts.task, *parts.variants, *parts.fixed_tasks):
            return parts
    known = ", ".join(parts.task for parts in reversed(REGISTRY))
    raise InputError(f'"{task}" is no kind of training that this release knows ({known}). Upgrade prefect-finetune.')


@cache
def _loaded(parts: Parts) -> "Kind":
    return parts.load_kind()(parts)


def kind_of(task: str) -> "Kind":
    return _loaded(parts_of(task))


def all_kinds() -> "list[Kind]":
    return [_loaded(parts) for parts in REGISTRY]


def reader_of(inputs: str) -> "Kind":
    """Return the most general kind whose models predict from these."""
    return next(kind for kind in reversed(all_kinds()) if kind.inputs == inputs)


def training_forms() -> "dict[str, type[FinetuneParameters]]":
    """Return the forms of the `finetune` flow, by deployment."""
    return {name: form for kind in reversed(all_kinds()) for name, form in kind.forms.items()}


def data_kinds() -> list[str]:
    """Return the values of the parameter `kind`."""
    return [name for parts in reversed(REGISTRY) for name in parts.variants or [parts.task]]


def with_each_kinds(group_of: Callable[[Parts], type[Group] | None]) -> Callable[[type[GroupT]], type[GroupT]]:
    """Make a class decorator that adds one group of each kind's parameters. A kind reads its own with `part`."""

    def extend(shared: type[GroupT]) -> type[GroupT]:
        own = dict.fromkeys(group for group in map(group_of, REGISTRY) if group)  # kinds may share one
        bases: tuple[type[Group], ...] = (*own, shared)
        whole = create_model(shared.__name__, __base__=bases, __module__=shared.__module__, __doc__=shared.__doc__)
        return cast("type[GroupT]", whole)

    return extend
