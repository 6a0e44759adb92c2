"""Loading and saving blocks from synchronous code, where a missing one is no error."""

from typing import TypeVar, cast

from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from pydantic import ValidationError

from prefect_finetune.errors import InputError
from prefect_finetune.spec.fields import explain

DEFAULT_NAME = "default"

BlockT = TypeVar("BlockT", bound=Block)


def find(kind: type[BlockT], name: str) -> BlockT | None:
    try:
        return cast(BlockT, kind.load(name, _sync=True))  # type: ignore[call-arg]
    except ValidationError as error:
        slug = kind.get_block_type_slug()
        raise InputError(f"The block {slug}/{name} is wrong: {explain(error, kind)} Edit it in the UI.") from None
    except ValueError as error:
        if isinstance(error.__cause__, ObjectNotFound):
            return None
        raise


def save(block: BlockT, name: str) -> BlockT:
    block.save(name, overwrite=True, _sync=True)  # type: ignore[call-arg]
    return block


def saved_names(kind: type[Block]) -> list[str]:
    with get_client(sync_client=True) as client:
        try:
            documents = client.read_block_documents_by_type(kind.get_block_type_slug(), include_secrets=False)
        except ObjectNotFound:
            return []
    return sorted(document.name for document in documents if document.name)


def name_of(block: Block) -> str:
    return str(block._block_document_name)
