"""A batch of rows with what a model gave for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from prefect_finetune.data.tables import read_table
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.base import Guesses
from prefect_finetune.spec.references import INPUT_FILE, PREDICTIONS_FILE
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import fetched


def texts_in(store: Store, dataset: Artifact, split: str) -> list[tuple[str, ...]]:
    columns = read_table(store, dataset, f"{split}.parquet", dataset.as_dataset.info.text_columns)
    return list(zip(*columns.to_pydict().values(), strict=True))


def input_of(store: Store, dataset: Artifact) -> Any:
    """Return rows to predict as an Arrow table of all the columns that they came with."""
    with fetched(store, dataset, INPUT_FILE) as file:
        return pa.ipc.open_file(file.read_bytes()).read_all()


def own_columns(store: Store, predictions: Artifact, dataset: Artifact) -> Any:
    """Return what the model has added, under the names that it would have if the input had taken none."""
    taken = input_of(store, dataset).column_names
    table = read_table(store, predictions, PREDICTIONS_FILE).drop_columns(taken)
    stems = [re.sub(r"_\d+$", "", name) for name in table.column_names]
    return table.rename_columns(
        [stem if stem in taken else name for stem, name in zip(stems, table.column_names, strict=True)]
    )


def distinct_rows(texts: Sequence[tuple[str, ...]]) -> list[int]:
    """Return the first place of each text. A repeat is no further evidence, and an empty row is none."""
    firsts: dict[tuple[str, ...], int] = {}
    for place, row in enumerate(texts):
        if any(row):
            firsts.setdefault(row, place)
    return list(firsts.values())


@dataclass(frozen=True)
class Batch:
    texts: list[tuple[str, ...]]
    guesses: Guesses | None = None
    """Of a model that gives classes."""

    @classmethod
    def predicted(cls, store: Store, predictions: Artifact) -> Self:
        dataset = store.load(f"datasets/{predictions.dataset_id}")
        kind = kind_of(dataset.as_dataset.info.task)
        guesses = kind.guesses(own_columns(store, predictions, dataset)) if kind.gives_classes else None
        return cls(texts_in(store, dataset, "test"), guesses)

    def only(self, places: list[int]) -> Self:
        return type(self)([self.texts[place] for place in places], self.guesses and self.guesses.only(places))

    @property
    def joined(self) -> list[str]:
        return [" ".join(row) for row in self.texts]
