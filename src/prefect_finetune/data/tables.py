"""The one stored form of a dataset, a Parquet file per split, and rows in and out of such files."""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.data.reader.table import as_cell
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import fetched

T = TypeVar("T")
_BATCH_ROWS = 8192


def in_batches(rows: Iterable[T]) -> Iterator[list[T]]:
    rows = iter(rows)
    while batch := list(islice(rows, _BATCH_ROWS)):
        yield batch


def write_rows(path: Path, schema: Any, rows: Iterable[tuple[Any, ...]]) -> None:
    with pq.ParquetWriter(path, schema) as writer:
        for batch in in_batches(rows):
            values = zip(*batch, strict=True)
            columns = [pa.array(each, arrow_type) for each, arrow_type in zip(values, schema.types, strict=True)]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def read_rows(path: Path, columns: list[str] | None = None) -> Iterator[tuple[Any, ...]]:
    with pq.ParquetFile(path, pre_buffer=False) as file:
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def stored_schema(text_columns: list[str], label_type: Any) -> Any:
    return pa.schema(dict.fromkeys(text_columns, pa.large_string()) | {"label": label_type, "idx": pa.int64()})


def in_split_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name != "train", not name.startswith("validation"), name))


def dataset_of(store: Store, evaluation: Artifact) -> tuple[Artifact, DatasetInfo]:
    dataset = store.load(f"datasets/{evaluation.dataset_id}")
    return dataset, dataset.as_dataset.info


def read_table(store: Store, artifact: Artifact, name: str, columns: list[str] | None = None) -> Any:
    with fetched(store, artifact, name) as file:
        return pq.read_table(file, columns=columns)


def read_columns(store: Store, artifact: Artifact, name: str, columns: list[str]) -> list[list[Any]]:
    """Read columns of a stored Parquet file. If `label` is among them, rows without one are left out."""
    rows = read_table(store, artifact, name, columns)
    if "label" in columns:
        rows = rows.filter(rows["label"].is_valid())
    return list(rows.to_pydict().values())


def families_file(split: str) -> str:
    return f"families-{split}.parquet"


def scored_families(store: Store, dataset: Artifact, split: str) -> dict[int, int] | None:
    """Return each row's family by its `idx`, if the split has copies or near copies."""
    if families_file(split) not in dataset.manifest.files:
        return None
    (numbers,) = read_columns(store, dataset, f"{split}.parquet", ["idx"])
    (family,) = read_columns(store, dataset, families_file(split), ["family"])
    return dict(zip(numbers, family, strict=True))


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, int | str) else as_cell(value)


def output_rows(source: Path) -> Iterator[dict[str, Any]]:
    """Yield a Parquet file's rows as JSON would hold them."""
    with pq.ParquetFile(source, pre_buffer=False, arrow_extensions_enabled=True) as file:
        nested = [field.name for field in file.schema_arrow if isinstance(field.type, pa.JsonType)]
        for batch in file.iter_batches(1024):
            for row in batch.to_pylist():
                yield _jsonable(row | {name: json.loads(row[name] or "null") for name in nested})
