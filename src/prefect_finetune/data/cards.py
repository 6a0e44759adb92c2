"""Datasets that a card (README.md) describes, on the Hub or in a folder. `datasets` says which files they have."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect_finetune.data.hub import Repo
from prefect_finetune.data.names import class_names
from prefect_finetune.data.pinning import SUFFIXES
from prefect_finetune.data.reader.files import File, suffix_of
from prefect_finetune.errors import InputError, causes, is_disk_full


def has_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"config_name:" in card.read_bytes()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from datasets.exceptions import DatasetsError
    from pyarrow import ArrowException
    from yaml import YAMLError

    try:
        yield
    except (DatasetsError, ArrowException, YAMLError, OSError, ValueError, RuntimeError) as error:
        if is_disk_full(error):
            raise
        *_, root_cause = filter(None, map(str, causes(error)))
        lines = root_cause.strip().splitlines()
        cause = " ".join(lines[: 2 if "Config name is missing" in lines[0] else 1]).rstrip(".")
        remedy = "Set subset (or task, for GLUE)." if "config" in cause.lower() else "Check its files."
        raise InputError(f'data: cannot read "{name}": {cause}. {remedy}') from error


def _builder(path: str, subset: str | None, scratch: Path, **options: Any) -> Any:
    """Return the dataset's builder with an empty cache, since the shared one goes by file times and outlives errors."""
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # the viewer's export is another service, and not pinned
    return datasets.load_dataset_builder(path, subset, cache_dir=str(scratch), **options)


def _class_names(builder: Any) -> dict[str, list[str]]:
    return class_names(builder.info.features.to_dict()) if builder.info.features else {}


def folder_files(folder: Path, subset: str | None, scratch: Path) -> dict[str, list[File]]:
    with _explained(str(folder)):
        builder = _builder(str(folder), subset, scratch)
    splits = builder.config.data_files
    names = _class_names(builder)
    return {str(split): [File(Path(path), str(path), names) for path in paths] for split, paths in splits.items()}


def hub_files(repo: Repo, commit: str, subset: str | None, scratch: Path) -> dict[str, list[File]]:
    from huggingface_hub import hf_hub_download

    def download(url: str) -> File:
        name = url.partition(f"{commit}/")[2]
        path = hf_hub_download(
            repo.name, name, repo_type="dataset", revision=commit, token=repo.token, local_dir=scratch
        )
        return File(Path(path), f"{repo.name}/{name}", _class_names(builder))

    with _explained(repo.name), repo.explained():
        builder = _builder(repo.name, subset, scratch, revision=commit, token=repo.token)
        urls = {str(split): list(files) for split, files in builder.config.data_files.items()}
        # Its own CSV reader loses rows at stray quotes and takes the text "null" for a missing value.
        if all(suffix_of(url) in SUFFIXES and f"{commit}/" in url for files in urls.values() for url in files):
            return {split: list(map(download, files)) for split, files in urls.items()}
        if builder.name == "csv":
            raise InputError(f'data: "{repo.name}" keeps its CSV files in an archive. Unpack it, and give the folder.')
        builder.download_and_prepare(verification_mode="no_checks")
        return {
            str(split): [File(Path(file["filename"]), f"{repo.name} ({split})") for file in rows.cache_files]
            for split, rows in builder.as_dataset().items()
        }
