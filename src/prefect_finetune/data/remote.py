"""Datasets in a bucket, at a URL or in a database."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import fsspec

from prefect_finetune.data.pinning import (
    Access,
    Files,
    Located,
    documents_among,
    left_unread,
    local_files,
    sort_into_splits,
)
from prefect_finetune.data.reader.beir import lookups_among
from prefect_finetune.data.reader.files import File, suffix_of
from prefect_finetune.data.sql import export_rows
from prefect_finetune.errors import FinetuneError, InputError, StoreError, naming_full_disks
from prefect_finetune.keys import digest
from prefect_finetune.store.access import AwsAccess
from prefect_finetune.store.s3 import S3Backend


def _objects(
    parameter: str,
    root: str,
    key: str,
    listing: Callable[[], dict[str, str]],
    download: Callable[[str, Path], object],
    wants_texts: bool,
) -> Located:
    """Locate an object or a folder in a bucket. `listing` gives the version of each key that starts as `key` does."""
    uri = root + key
    prefix = f"{key.rstrip('/')}/".lstrip("/")

    def versions() -> dict[str, str]:
        found = listing()
        if key in found and key != prefix:
            return {key: found[key]}
        return {name: version for name, version in found.items() if name.startswith(prefix)}

    pinned = versions()
    if not pinned:
        raise InputError(f"{parameter}: there is nothing at {uri}. Check the URI.")
    splits = {"train": [key]}
    notes = list[str]()
    lookups = [prefix + name for name in lookups_among([name.removeprefix(prefix) for name in pinned])]
    texts: dict[str, list[str]] = {}
    if list(pinned) != [key]:
        present = [name.removeprefix(prefix) for name in pinned]
        texts = documents_among(present, wants_texts)
        names, notes = (texts, left_unread(uri, present, texts)) if texts else sort_into_splits(uri, present)
        splits = {split: [prefix + name for name in group] for split, group in names.items()}

    def fetch(scratch: Path) -> Files:
        def copy(name: str, beside: tuple[File, ...] = ()) -> File:
            download(name, scratch / digest(name))
            return File(scratch / digest(name), root + name, lookups=beside)

        beside = tuple(map(copy, lookups))
        files = {split: [copy(name, beside) for name in group] for split, group in splits.items()}
        if texts:
            files = {split: [File(scratch, uri, documents=tuple(group))] for split, group in files.items()}
        return Files(files, notes=notes)

    read = {split: [*group, *lookups] for split, group in splits.items()}
    content = digest({split: [[suffix_of(name), pinned[name]] for name in group] for split, group in read.items()})
    return Located(uri, content, fetch, lambda: versions() == pinned)


def in_s3(parameter: str, uri: str, access: AwsAccess, wants_texts: bool) -> Located:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    backend = S3Backend(f"s3://{bucket}", access)

    def listing() -> dict[str, str]:
        try:
            return backend.versions(key)
        except StoreError as error:
            raise StoreError(str(error).replace("Cannot use the store at", f"{parameter}: cannot read")) from None

    return _objects(parameter, f"s3://{bucket}/", key, listing, backend.download, wants_texts)


@contextmanager
def _explained(parameter: str, shown: str) -> Iterator[None]:
    try:
        with naming_full_disks("the temporary folder (TMPDIR moves it)"):
            yield
    except FinetuneError:
        raise
    except ImportError:
        extra = "gcs" if shown.startswith("gs") else "azure"
        raise InputError(f"{parameter}: {shown} needs `pip install prefect-finetune[{extra}]`.") from None
    except Exception as error:  # each file system has errors of its own
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise InputError(f"{parameter}: cannot read {shown} ({cause}). Check the URI and your access to it.") from None


def in_bucket(parameter: str, uri: str, wants_texts: bool) -> Located:
    with _explained(parameter, uri):
        system, key = fsspec.url_to_fs(uri, use_listings_cache=False, skip_instance_cache=True)

    @_explained(parameter, uri)
    def listing() -> dict[str, str]:
        found = {key: system.info(key)} if system.isfile(key) else system.find(key, detail=True) or {}
        return {name: str(each.get("etag") or each) for name, each in found.items()}

    download = _explained(parameter, uri)(system.get_file)
    return _objects(parameter, f"{uri.partition(':')[0]}://", key, listing, download, wants_texts)


def _copied(shown: str, name: str, write: Callable[[Path], object]) -> Located:
    """Locate a source that has no version to ask for, by a copy that lasts as long as the result does."""
    file = File(Path(tempfile.mkdtemp(), "rows"), name)
    weakref.finalize(file, shutil.rmtree, file.path.parent)
    write(file.path)
    return local_files(shown, Files({"train": [file]}))


def at_url(parameter: str, url: str) -> Located:
    from aiohttp import ClientTimeout

    parts = urlsplit(url)
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"  # a signature or a password is secret
    client = {"trust_env": True, "timeout": ClientTimeout(sock_connect=60, sock_read=300)}
    with _explained(parameter, shown):
        system = fsspec.filesystem("http", encoded="%" in url, client_kwargs=client)
        return _copied(shown, shown, partial(system.get_file, url))


def in_database(uri: str, query: str | None, access: Access, keep_order: bool) -> Located:
    if not (query and access.database):
        raise InputError(f"query: {uri} needs one, such as query='select text, label from tickets'.")
    export = partial(export_rows, access.database(uri.removeprefix("sql://")), query, sort=not keep_order)
    return _copied(f"a query of {uri}", f"the result from {uri}", export)
