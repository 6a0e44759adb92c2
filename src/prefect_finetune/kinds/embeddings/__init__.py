"""Queries and the documents that answer them, which an embedding model learns to place together."""

from typing import Literal

from pydantic import Field

from prefect_finetune.kinds.parts import Engine, KindClass, Parts
from prefect_finetune.spec.fields import Group, Text


class SearchPrompts(Group):
    query_prompt: Text | None = Field(
        None,
        description='An embedding model reads this text before each query, such as "query: " for E5. A trained '
        "model keeps it. The default is the model's own prompt.",
    )
    document_prompt: Text | None = Field(
        None, description='An embedding model reads this text before each document, such as "passage: " for E5.'
    )


class Embedding(Group):
    embed_as: Literal["document", "query"] | None = Field(
        None, description="Embed each text as a document or as a query. The default is document."
    )


def _kind() -> KindClass:
    from prefect_finetune.kinds.embeddings.kind import EmbeddingsKind

    return EmbeddingsKind


def _engine() -> Engine:
    from prefect_finetune.kinds.embeddings.engine.running import ENGINE

    return ENGINE


PARTS = Parts(
    task="embeddings",
    scored_beside_base=True,
    prompting=SearchPrompts,
    predicting=Embedding,
    load_kind=_kind,
    load_engine=_engine,
)
