"""Finding the store that runs write to, without starting a server."""

import asyncio
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefect.settings import get_current_settings

from prefect_finetune.errors import TargetError
from prefect_finetune.keys import digest
from prefect_finetune.settings import PREFIX, current_settings
from prefect_finetune.store import Store, open_store
from prefect_finetune.store.s3 import S3Backend

if TYPE_CHECKING:
    from prefect_finetune.blocks import FinetuneStore


_DEFAULT_BLOCK = """
select data from block_document join block_type on block_type.id = block_type_id
where slug = 'finetune-store' and block_document.name = 'default'
"""


def current_store() -> Store:
    store = _find()
    store.require_known_format()
    return store


def engine_environment(store: Store) -> dict[str, str]:
    """Return the variables with which an engine process reaches the store."""
    return store.backend.access.to_environment() if isinstance(store.backend, S3Backend) else {}


def _find() -> Store:
    prefect = get_current_settings()
    own = current_settings()
    if own.store and ":/" not in own.store:
        return open_store(str(own.path(own.store)))
    if not (own.store or prefect.api.url):
        return _default_store()
    from prefect_finetune.blocks import FinetuneStore

    if not prefect.api.url:
        return FinetuneStore.at(str(own.store)).opened

    from prefect_finetune.client.server import prefect_api

    with prefect_api():  # the block may hold the bucket's credentials
        return FinetuneStore.current().opened


def _default_store() -> Store:
    """Decrypting the default block takes seconds of imports, so one that names the home folder is remembered."""
    home = (Path(get_current_settings().home) / "finetune").resolve()
    marker = home / ".default"
    saved = _encrypted_default()
    if saved == [] or (saved and marker.exists() and marker.read_text() == digest(saved)):
        return open_store(str(home))
    block = asyncio.run(_saved_in_the_database())
    if saved and block.uri == str(home):
        with suppress(OSError):
            marker.write_text(digest(saved))
    return block.opened


def _encrypted_default() -> list[Any] | None:
    """Return the default block's rows in the local server's SQLite file, or None if they cannot be read from there."""
    prefect = get_current_settings()
    url = prefect.server.database.connection_url
    file = prefect.home / "prefect.db"
    if url and str(file) not in url.get_secret_value():
        return None
    if not file.exists():
        return []
    with suppress(sqlite3.Error), closing(sqlite3.connect(file)) as database:
        return database.execute(_DEFAULT_BLOCK).fetchall()
    return None


async def _saved_in_the_database() -> "FinetuneStore":
    """Read as a server would, without starting one."""
    from prefect.server.database import provide_database_interface
    from prefect.server.models.block_documents import read_block_document_by_name
    from sqlalchemy.exc import SQLAlchemyError

    from prefect_finetune.blocks import FinetuneStore
    from prefect_finetune.blocks.documents import DEFAULT_NAME, explained

    database = provide_database_interface()
    slug = FinetuneStore.get_block_type_slug()
    try:
        async with database.session_context() as session:
            saved = await read_block_document_by_name(session, DEFAULT_NAME, slug, include_secrets=True)
    except (SQLAlchemyError, OSError) as error:
        raise TargetError(
            f"Cannot look up the store in Prefect's database ({str(error).splitlines()[0]}). "
            f"Run `prefect-finetune up` once, or set {PREFIX}STORE."
        ) from None
    finally:
        await (await database.engine()).dispose()
    with explained(FinetuneStore, DEFAULT_NAME):
        return FinetuneStore.model_validate(saved.data) if saved else FinetuneStore.in_home()
