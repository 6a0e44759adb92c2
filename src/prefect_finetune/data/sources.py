"""Datasets: from the Hub, a folder, the store or the bundled sample."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect_finetune.data.glue import GLUE
from prefect_finetune.data.hub import Repo
from prefect_finetune.data.paths import local_folder, refuse_revision
from prefect_finetune.data.tables import RawSplit, read_stored
from prefect_finetune.errors import InputError, causes, is_disk_full
from prefect_finetune.keys import digest, file_digest
from prefect_finetune.spec.parameters import DataSource
from prefect_finetune.spec.references import DatasetInfo, Objective
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import resolve

DEMO = Objective(
    task="tickets", text_columns=["text"], labels=["account", "billing", "bug", "delivery"], metrics=["accuracy"]
)
_DEMO_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class PinnedData:
    description: str
    objective: Objective
    content: str
    """Changes whenever the rows could: a commit, a digest of files, or an artifact's id."""
    read: Callable[[Path], dict[str, RawSplit]]
    """Reads the splits, given an empty folder to work in."""
    stored: Artifact | None = None


def pin_data(source: DataSource, store: Store, base_folder: Path, token: str | None) -> PinnedData:
    if source.data.startswith("@"):
        refuse_revision("data_revision", source.data_revision, source.data)
        return _stored(source, store)
    if folder := local_folder("data", source.data, base_folder):
        refuse_revision("data_revision", source.data_revision, source.data)
        return _folder(source, folder)
    repo = Repo("dataset", source.data, token)
    commit = repo.pin(source.data_revision)

    def read(scratch: Path) -> dict[str, RawSplit]:
        with _refusing_bad_data(source), repo.explained():
            return _splits(_builder(source, scratch, source.data, source.task, revision=commit, token=token))

    return PinnedData(f"{source.task} of {source.data} at commit {commit[:12]}", GLUE[source.task], commit, read)


def demo_data() -> PinnedData:
    import pyarrow.json

    files = {split: _DEMO_FOLDER / f"tickets_{split}.jsonl" for split in ("train", "validation")}
    return PinnedData(
        "the bundled sample of model-written, model-labelled support tickets",
        DEMO,
        digest({split: file_digest(file) for split, file in files.items()}),
        lambda _: {split: RawSplit(pyarrow.json.read_json(file)) for split, file in files.items()},
    )


def _stored(source: DataSource, store: Store) -> PinnedData:
    artifact = resolve(store, source.data, "dataset")
    info = DatasetInfo.model_validate(artifact.details["info"])
    # A stored dataset knows its task, so only a task that was changed from the default can conflict.
    if source.task not in (info.task, DataSource().task):
        raise InputError(f"task: dataset {artifact.id} holds {info.task}, not {source.task}. Leave task out.")
    return PinnedData(
        f"the stored {info.task} dataset {artifact.id}",
        Objective.model_validate(info.model_dump()),
        artifact.id,
        lambda scratch: read_stored(store.fetch(artifact, scratch), info),
        artifact,
    )


def _folder(source: DataSource, folder: Path) -> PinnedData:
    card = folder / "README.md"
    has_configs = card.is_file() and "config_name:" in card.read_text(errors="replace")
    if not has_configs and (folder / source.task).is_dir():
        return _folder(source, folder / source.task)
    arguments = (str(folder), source.task if has_configs else None)

    def content(builder: Any) -> str:
        # Bytes, not sizes and times, which an edit can leave as they were.
        splits = {str(s): [file_digest(Path(f)) for f in files] for s, files in builder.config.data_files.items()}
        return digest([splits, file_digest(card) if card.is_file() else None])

    with tempfile.TemporaryDirectory() as scratch, _refusing_bad_data(source):
        pinned = content(_builder(source, Path(scratch), *arguments))

    def read(scratch: Path) -> dict[str, RawSplit]:
        with _refusing_bad_data(source):
            builder = _builder(source, scratch, *arguments)
            splits = _splits(builder)
            if content(builder) != pinned:
                raise InputError(f"data: {folder} changed while it was being read. Run again once it is written.")
            return splits

    return PinnedData(f"{source.task} in {folder}", GLUE[source.task], pinned, read)


def _builder(source: DataSource, scratch: Path, path: str, config: str | None, **options: Any) -> Any:
    """A `datasets` builder with an empty cache: the shared one goes by file times and outlives Hub errors."""
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # the viewer's export is another service, and not pinned
    builder = datasets.load_dataset_builder(path, config, cache_dir=str(scratch), **options)
    if builder.name not in ("parquet", "json", "arrow"):
        # Its CSV reader loses rows at stray quotes and turns the text "null" into a missing value.
        raise InputError(f'data: "{source.data}" holds {builder.name} files. Convert them to Parquet or JSON Lines.')
    return builder


def _splits(builder: Any) -> dict[str, RawSplit]:
    builder.download_and_prepare(verification_mode="no_checks")
    return {
        str(name): RawSplit(split.data.table, getattr(split.features.get("label"), "names", None))
        for name, split in builder.as_dataset().items()
    }


@contextmanager
def _refusing_bad_data(source: DataSource) -> Iterator[None]:
    from datasets.exceptions import DatasetsError
    from pyarrow import ArrowException
    from yaml import YAMLError

    try:
        yield
    except (DatasetsError, ArrowException, YAMLError, OSError, ValueError) as error:
        if is_disk_full(error):
            raise
        cause = str([cause for cause in causes(error) if str(cause)][-1]).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f'data: cannot read {source.task} from "{source.data}": {cause}. It should hold train and validation '
            f"splits as Parquet or JSON Lines, directly or under {source.task}/."
        ) from error
