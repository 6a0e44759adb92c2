"""`pull`: an artifact's files, verified, in a folder of the user's."""

import tempfile
from pathlib import Path

from prefect.settings import get_current_settings

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.cli.output import Output
from prefect_finetune.errors import InputError, naming_full_disks
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import resolve


def _locate(reference: str) -> tuple[Store, Artifact]:
    """Look where runs write. Only the saved block needs a server, so that comes last if none is configured."""
    settings, block = get_current_settings(), FinetuneStore.from_setting()
    if not settings.api.url:
        store = (block or FinetuneStore()).opened
        try:
            return store, resolve(store, reference)
        except InputError:
            if block or not (settings.home / "prefect.db").exists():
                raise
    if block is None or block.bucket:
        from prefect_finetune.cli.server import prefect_api

        with prefect_api():
            block = FinetuneStore.current()
    return block.opened, resolve(block.opened, reference)


def pull_artifact(reference: str, folder: Path, output: Output) -> None:
    folder = folder.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use, and pull overwrites nothing. Give a new or empty folder.")
    store, artifact = _locate(reference)
    try:
        with naming_full_disks(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # Files take their names only once all have passed their checksums.
            with tempfile.TemporaryDirectory(dir=folder, prefix=".pulling-") as partial:
                for entry in list(store.fetch(artifact, Path(partial)).iterdir()):
                    entry.rename(folder / entry.name)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give another folder.") from error
    kind = artifact.manifest.kind
    output.line(f"Pulled {kind} {artifact.id} to {folder}")
    output.result({"kind": kind, "id": artifact.id, "uri": artifact.uri, "path": str(folder)})
