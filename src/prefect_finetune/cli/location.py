"""Finding the store that runs write to, without a server where that can be known."""

from prefect.settings import get_current_settings

from prefect_finetune.settings import current_settings, default_store_marker
from prefect_finetune.store import Store, open_store


def current_store() -> Store:
    prefect, own = get_current_settings(), current_settings()
    if own.store and ":/" not in own.store:
        return open_store(str(own.path(own.store)))
    if not (own.store or prefect.api.url or _may_be_elsewhere()):
        return open_store(str((prefect.home / "finetune").resolve()))
    from prefect_finetune.blocks import FinetuneStore

    if not prefect.api.url and (block := FinetuneStore.from_setting()):
        return block.opened
    from prefect_finetune.cli.server import prefect_api

    with prefect_api():  # the block may hold the bucket's credentials
        return FinetuneStore.current().opened


def _may_be_elsewhere() -> bool:
    """Whether the database in the Prefect home may have a default store other than the folder beside it."""
    return (get_current_settings().home / "prefect.db").exists() and not default_store_marker().exists()
