"""Finding the store that runs write to, without starting a server."""

import asyncio
from typing import TYPE_CHECKING

from prefect.settings import get_current_settings

from prefect_finetune.errors import TargetError
from prefect_finetune.settings import PREFIX, current_settings, default_store_marker
from prefect_finetune.store import S3Backend, Store, open_store

if TYPE_CHECKING:
    from prefect_finetune.blocks import FinetuneStore


def current_store() -> Store:
    (store := _find()).require_known_format()
    return store


def engine_environment(store: Store) -> dict[str, str]:
    """Return the variables with which an engine process reaches the store."""
    return store.backend.access.to_environment() if isinstance(store.backend, S3Backend) else {}


def _find() -> Store:
    prefect, own = get_current_settings(), current_settings()
    if own.store and ":/" not in own.store:
        return open_store(str(own.path(own.store)))
    if not (own.store or prefect.api.url or _may_be_elsewhere()):
        return open_store(str((prefect.home / "finetune").resolve()))
    from prefect_finetune.blocks import FinetuneStore

    if not prefect.api.url:
        return (FinetuneStore.from_setting() or asyncio.run(_saved_in_the_database())).opened

    from prefect_finetune.client.server import prefect_api

    with prefect_api():  # the block may hold the bucket's credentials
        return FinetuneStore.current().opened


def _may_be_elsewhere() -> bool:
    """Whether the local server's database may have a default store other than the folder in the Prefect home."""
    prefect = get_current_settings()
    url = prefect.server.database.connection_url
    is_own = url is None or str(prefect.home / "prefect.db") in url.get_secret_value()
    return ((prefect.home / "prefect.db").exists() or not is_own) and not default_store_marker().exists()


async def _saved_in_the_database() -> "FinetuneStore":
    """Read as a server would, without starting one."""
    from prefect.server.database import provide_database_interface
    from prefect.server.models.block_documents import read_block_document_by_name
    from sqlalchemy.exc import SQLAlchemyError

    from prefect_finetune.blocks import FinetuneStore
    from prefect_finetune.blocks.documents import DEFAULT_NAME

    database, slug = provide_database_interface(), FinetuneStore.get_block_type_slug()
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
    return (FinetuneStore.model_validate(saved.data) if saved else FinetuneStore.in_home()).as_default()
