"""Which rows two stored datasets share, and what has changed between the runs of a schedule."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, compress

import numpy as np

from prefect_finetune.data.families import Content, families
from prefect_finetune.data.tables import read_rows
from prefect_finetune.data.writing import contents
from prefect_finetune.errors import DamagedArtifact
from prefect_finetune.keys import digest
from prefect_finetune.kinds import kind_of
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.manifests import ModelDetails
from prefect_finetune.spec.parameters import ModelChoice, Recipe, Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef, ModelSource, Record
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import fetched


def _ancestors(store: Store, model_id: str) -> Iterator[ModelDetails]:
    """Yield a stored model, and the stored models that it started from."""
    visited = set()
    while model_id not in visited:
        visited.add(model_id)
        model = store.peek(f"models/{model_id}")
        if model is None:
            return
        yield model.as_model
        model_id = model.as_model.base_model


def training_sets(store: Store, models: Iterable[ModelSource]) -> list[str]:
    """Return the ids of the datasets that these models and their ancestors were trained on."""
    stored = (model.version for model in models if model.origin == "stored")
    return sorted({dataset for each in stored for ancestor in _ancestors(store, each) for dataset in ancestor.datasets})


def _split_rows(store: Store, dataset: Artifact, split: str) -> Iterator[Content]:
    with fetched(store, dataset, f"{split}.parquet") as file:
        yield from contents(file, kind_of(dataset.as_dataset.info.task))


def training_rows(store: Store, dataset_ids: Iterable[str]) -> Iterator[Content]:
    for each in dataset_ids:
        yield from _split_rows(store, store.load(f"datasets/{each}"), "train")


def rows_trained_on(store: Store, model: Artifact, dataset: Artifact, split: str) -> set[int] | None:
    """Return the `idx` of a split's rows that a model or its ancestors were trained on, or on near copies of.

    None means that its training data is gone.
    """
    learned = {each for ancestor in _ancestors(store, model.id) for each in ancestor.datasets}
    info = dataset.as_dataset.info
    if dataset.as_dataset.scores_no_trained_rows or kind_of(info.task).is_benchmark(info):
        learned.discard(dataset.id)
    if not learned:
        return set()
    with fetched(store, dataset, f"{split}.parquet") as file:
        numbers = [number for (number,) in read_rows(file, ["idx"])]
    try:
        family = families(chain(_split_rows(store, dataset, split), training_rows(store, sorted(learned))))
    except DamagedArtifact:
        return None
    return set(compress(numbers, np.isin(family[: len(numbers)], family[len(numbers) :])))


def _contents(store: Store, dataset: Artifact) -> Counter[int]:
    """Count a dataset's rows by hash. Labels go by name, since a new class renumbers the others."""
    counts = Counter[int]()
    info = dataset.as_dataset.info
    kind = kind_of(info.task)
    for split in info.splits:
        with fetched(store, dataset, f"{split}.parquet") as file:
            for *texts, label in read_rows(file, [*info.text_columns, "label"]):
                named = kind.example(info, texts, label) if info.labels else label
                counts[hash((*texts, repr(named)))] += 1
    return counts


def describe_change(store: Store, before: str, after: str) -> str:
    try:
        old, new = (_contents(store, store.load(f"datasets/{each}")) for each in (before, after))
    except DamagedArtifact:
        return f"dataset {before} -> {after}"
    added = (new - old).total()
    gone = (old - new).total()
    rows = f"{added:,} new or edited, {gone:,} removed or replaced" if added or gone else "the same, in another order"
    return f"dataset {before} -> {after}; rows: {rows}"


class _Seen(Record):
    dataset: str
    model: str
    run: str | None = None
    """The first that finished with these two."""


class RunHistory:
    """The data and the model that the last run with these parameters saw."""

    def __init__(self, store: Store, parameters: Group, dataset: DatasetRef, model: ModelSource) -> None:
        names = {name for group in (DataSource, Sampling, ModelChoice, Recipe) for name in group.model_fields}
        self._store = store
        self._path = f"series/{digest(parameters.model_dump(include=names, exclude_none=True))[:32]}.json"
        self._dataset = dataset
        self._model = model
        record = store.read_record(self._path)
        self._before = _Seen.model_validate(record) if record else None
        self.since = self._before.run if self._before else None

    def changes(self) -> dict[str, str]:
        before = self._before
        changes = {}
        if before and before.dataset != self._dataset.id:
            changes["data"] = describe_change(self._store, before.dataset, self._dataset.id)
        if before and before.model != self._model.version:
            changes["model"] = f"{self._model.name} {before.model[:12]} -> {self._model.version[:12]}"
        return changes

    def record(self, run: str | None) -> None:
        now = _Seen(dataset=self._dataset.id, model=self._model.version, run=self.since)
        if now != self._before:
            self._store.write_record(self._path, now.model_dump() | {"run": run})
