"""Loading and saving blocks from synchronous code, where a missing one is no error."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import BlockDocumentUpdate
from prefect.client.schemas.objects import BlockDocument
from prefect.exceptions import ObjectNotFound
from pydantic import ValidationError

from prefect_finetune.errors import InputError, causes
from prefect_finetune.spec.fields import explain

DEFAULT_NAME = "default"

BlockT = TypeVar("BlockT", bound=Block)


@contextmanager
def explained(block_type: type[Block], name: str | None) -> Iterator[None]:
    try:
        yield
    except (ValidationError, RuntimeError) as raised:  # Prefect wraps the first in the second when it loads a block
        error = next((each for each in causes(raised) if isinstance(each, ValidationError)), None)
        if error is None:
            raise
        slug = block_type.get_block_type_slug()
        remedy = f"Edit it in the UI, or run `prefect block delete {slug}/{name}`."
        raise InputError(
            f"The block {slug}/{name} is wrong: {explain(error, block_type).rstrip('.')}. {remedy}"
        ) from None


def find(block_type: type[BlockT], name: str) -> BlockT | None:
    try:
        with explained(block_type, name):
            return cast(BlockT, block_type.load(name, _sync=True))  # type: ignore[call-arg]
    except ValueError as error:
        if isinstance(error.__cause__, ObjectNotFound):
            return None
        raise


def save(block: BlockT, name: str) -> BlockT:
    block.save(name, overwrite=True, _sync=True)  # type: ignore[call-arg]
    return block


def replace(block: Block, name: str) -> None:
    """Saving merges a block into the saved one, and so would keep the fields that it lacks."""
    saved = save(block, name)._to_block_document(name=name, include_secrets=True)
    with get_client(sync_client=True) as client:
        client.update_block_document(saved.id, BlockDocumentUpdate(data=saved.data, merge_existing_data=False))


def documents_of(block_types: Iterable[type[Block]]) -> list[BlockDocument]:
    """All the saved blocks of several types, in one request."""
    wanted = {"slug": {"any_": [block_type.get_block_type_slug() for block_type in block_types]}}
    with get_client(sync_client=True) as client:
        answer = client.request(
            "POST", "/block_documents/filter", json={"block_types": wanted, "include_secrets": True}
        )
    return BlockDocument.model_validate_list(answer.json())


def block_in(document: BlockDocument, block_type: type[BlockT]) -> BlockT:
    with explained(block_type, document.name):
        return block_type._from_block_document(document)


def without_empty_blocks(values: Any, *fields: str) -> Any:
    """The UI's form sends {} for an optional block that is left empty."""
    if not isinstance(values, dict):
        return values
    return {name: None if name in fields and value == {} else value for name, value in values.items()}


def name_of(block: Block) -> str:
    return str(block._block_document_name)
