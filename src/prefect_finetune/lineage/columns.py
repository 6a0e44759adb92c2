"""What a user's file holds besides a dataset's rows: their lines, and the columns that no model reads."""

import tempfile
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from prefect_finetune.data.summary import Summary
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.notes import read_notes
from prefect_finetune.spec.references import DatasetRef, ModelSource, free_names
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import fetched


def _folder(dataset_id: str, what: str) -> str:
    return f"notes/datasets/{dataset_id}/{what}"


def write_reading(store: Store, key: str, summary: Summary) -> None:
    """Under the download's key, and not in the manifest: different files can give the same rows."""
    store.write_record(f"readings/{key}.json", {"account": summary.as_json()})


def read_reading(store: Store, key: str) -> Summary:
    record = store.read_record(f"readings/{key}.json") or {}
    return Summary.model_validate(record.get("account", {}))


def trained_columns(store: Store, model: ModelSource | None = None) -> list[str] | None:
    """Return the names of the columns that a stored model read in the user's file, if they are known."""
    artifact = store.peek(f"models/{model.version}") if model and model.origin == "stored" else None
    if not artifact or not kind_of(artifact.as_model.task).predicts_from_trained_columns:
        return None
    if named := read_notes(store, artifact.path).text_columns:
        return named
    readings = store.backend.folders(_folder(artifact.as_model.dataset, "lines"), "")
    return next(filter(None, (read_reading(store, key).own_text_columns for key in sorted(readings))), None)


def trained_label_column(store: Store, model: Artifact) -> str | None:
    """Return the name of the one column that held a stored model's labels, if it is known."""
    readings = store.backend.folders(_folder(model.as_model.dataset, "lines"), "")
    found = (read_reading(store, key).label_column for key in sorted(readings))
    return next((name for name in found if name and "," not in name), None)


def store_notes(store: Store, dataset: Artifact, key: str, folder: Path) -> None:
    """They go under the download's key, since files with other ids or dates can give the same dataset."""
    for file in folder.iterdir():
        what, _, name = file.name.partition("-")
        store.backend.upload(file, f"{_folder(dataset.id, what)}/{key}/{name}")


def find_notes(store: Store, dataset: Artifact, what: str, key: str | None) -> str | None:
    """Return the key of a dataset's `lines` or `columns`. Without `key`, they must have come from one file."""
    keys = [each for each in store.backend.folders(_folder(dataset.id, what), "") if key in (None, each)]
    return keys[0] if len(keys) == 1 else None


def places_of(store: Store, dataset: DatasetRef, split: str, rows: list[int]) -> list[dict[str, Any]]:
    """Return the `file` and the `line` of the rows at these positions of a split, or None where they are unknown."""
    if not dataset.lines:
        return [{"file": None, "line": None}] * len(rows)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "lines")
        store.backend.download(f"{_folder(dataset.id, 'lines')}/{dataset.lines}/{split}.parquet", file)
        return list(pq.read_table(file).take(rows).to_pylist())


def scored_rows(store: Store, dataset: DatasetRef, evaluation: Artifact) -> str | None:
    """Return the URI of a folder with each split's predictions and other columns, if there are any."""
    if not dataset.other_columns:
        return None
    source = f"{_folder(dataset.id, 'columns')}/{dataset.other_columns}"
    target = f"notes/{evaluation.path}/rows/{dataset.other_columns}"
    for name in store.backend.listing(source).keys() - store.backend.listing(target).keys():
        with tempfile.TemporaryDirectory() as folder, fetched(store, evaluation, f"predictions/{name}") as file:
            joined = Path(folder, name)
            store.backend.download(f"{source}/{name}", joined)
            rows = pq.read_table(file)
            others = pq.read_table(joined)
            if "row" in rows.column_names:  # rows may be left out
                others = others.take(rows["row"])
            for title, column in zip(free_names(others.column_names, rows.column_names), others.columns, strict=True):
                rows = rows.append_column(title, column)
            pq.write_table(rows, joined)
            store.backend.upload(joined, f"{target}/{name}")
    return f"{store.uri}/{target}"
