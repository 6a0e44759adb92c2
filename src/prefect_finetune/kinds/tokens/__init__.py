"""Texts with marked entities. Whatever a file's layout, an entity is stored as a span of characters."""

from pydantic import Field

from prefect_finetune.kinds.parts import Engine, KindClass, Parts
from prefect_finetune.spec.fields import Group, Names


class TagNames(Group):
    tag_names: Names | None = Field(
        None,
        description="If the tags are numbers, list their names from 0 on, as in O,B-PER,I-PER. By default, they "
        "come from the file.",
    )


def _kind() -> KindClass:
    from prefect_finetune.kinds.tokens.kind import TokensKind

    return TokensKind


def _engine() -> Engine:
    from prefect_finetune.kinds.tokens.engine.running import ENGINE

    return ENGINE


PARTS = Parts(task="tokens", reading=TagNames, load_kind=_kind, load_engine=_engine)
