"""The one stored form of a dataset: a Parquet file per split, and a description."""

from collections.abc import Iterable
from typing import Any

import pyarrow.parquet as pq

from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import fetched


def in_split_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name != "train", not name.startswith("validation"), name))


def info_of(dataset: Artifact) -> DatasetInfo:
    return dataset.as_dataset.info


def dataset_of(store: Store, evaluation: Artifact) -> tuple[Artifact, DatasetInfo]:
    dataset = store.load(f"datasets/{evaluation.dataset_id}")
    return dataset, dataset.as_dataset.info


def read_columns(store: Store, artifact: Artifact, name: str, columns: list[str]) -> list[list[Any]]:
    """Read columns of a stored Parquet file. If `label` is among them, rows without one are left out."""
    with fetched(store, artifact, name) as file:
        rows = pq.read_table(file, columns=columns)
    return list((rows.filter(rows["label"].is_valid()) if "label" in columns else rows).to_pydict().values())


def families_file(split: str) -> str:
    return f"families-{split}.parquet"


def scored_families(store: Store, dataset: Artifact, split: str) -> dict[int, int] | None:
    """Return each row's family by its `idx`, if the split has copies or near copies."""
    if families_file(split) not in dataset.manifest.files:
        return None
    (numbers,) = read_columns(store, dataset, f"{split}.parquet", ["idx"])
    (family,) = read_columns(store, dataset, families_file(split), ["family"])
    return dict(zip(numbers, family, strict=True))
