"""The one stored form of a dataset: a Parquet file per split, and a description."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefect_finetune.errors import InputError
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.references import DATASET_FILE, DatasetInfo, Objective, Split

# Not the recipe's seed: runs that differ in seed must share their rows, or their scores cannot be compared.
_SAMPLE_SEED = 0
_UNLABELLED = -1


@dataclass(frozen=True)
class RawSplit:
    table: Any
    label_names: list[str] | None = None
    """What the source calls its label numbers, if it says."""


def read_stored(folder: Path, info: DatasetInfo) -> dict[str, RawSplit]:
    return {name: RawSplit(pq.read_table(folder / f"{name}.parquet"), info.labels) for name in info.splits}


def write_dataset(raw: dict[str, RawSplit], objective: Objective, sampling: Sampling, folder: Path) -> DatasetInfo:
    splits = {}
    for name in sorted(raw, key=lambda name: (name != "train", not name.startswith("validation"), name)):
        if not re.fullmatch(r"[\w.]+", name) or not raw[name].table.num_rows:
            raise InputError(f'data: the split "{name}" is empty or oddly named. Fill, rename or remove it.')
        table = _normalise(name, raw[name], objective)
        table = _sample(table, sampling.max_train_rows if name == "train" else sampling.max_eval_rows)
        pq.write_table(table, folder / f"{name}.parquet")
        splits[name] = Split(rows=table.num_rows, labelled=table.num_rows - table["label"].null_count)
    info = DatasetInfo(**objective.model_dump(), splits=splits)
    (folder / DATASET_FILE).write_text(info.model_dump_json(indent=1))
    return info


def _sample(table: Any, limit: int | None) -> Any:
    if limit is None or limit >= table.num_rows:
        return table
    return table.take(np.sort(np.random.RandomState(_SAMPLE_SEED).permutation(table.num_rows)[:limit]))


def _normalise(split: str, raw: RawSplit, objective: Objective) -> Any:
    table, columns = raw.table, {}
    for name in objective.text_columns:
        if name not in table.column_names:
            raise InputError(
                f'data: {objective.task} needs a "{name}" column, and {split} has '
                f"{', '.join(table.column_names)}. Check task, or rename the column."
            )
        if table[name].null_count:
            row = pc.index(table[name].is_null(), True).as_py() + 1
            raise InputError(f'data: row {row} of {split} has no "{name}". Fill it in or remove the row.')
        if not (pa.types.is_string(table[name].type) or pa.types.is_large_string(table[name].type)):
            raise InputError(f'data: "{name}" in {split} holds {table[name].type}. Store it as text.')
        columns[name] = table[name].cast(pa.large_string())

    values = table["label"].to_pylist() if "label" in table.column_names else [None] * table.num_rows
    labels = [_label(value, raw.label_names, objective, split, row) for row, value in enumerate(values, 1)]
    if split == "train" and None in labels:
        raise InputError(
            f"data: {labels.count(None):,} rows of train have no label, the first being row "
            f'{labels.index(None) + 1}. Give each a value in the "label" column, or remove it.'
        )
    columns["label"] = pa.array(labels, pa.int64() if objective.labels else pa.float64())
    has_index = "idx" in table.column_names and pa.types.is_integer(table["idx"].type)
    columns["idx"] = table["idx"].cast(pa.int64()) if has_index else np.arange(table.num_rows)
    return pa.table(columns).combine_chunks()


def _label(value: Any, names: list[str] | None, objective: Objective, split: str, row: int) -> float | None:
    """A label as the objective counts them. Where the source names its numbers, the names decide."""
    if value is None or value == _UNLABELLED:
        return None
    is_number = type(value) in (int, float) and math.isfinite(value)
    if objective.labels is None:
        if is_number:
            return float(value)
        raise InputError(f"data: row {row} of {split} has the label {value!r}. {objective.task} needs a number.")
    # Names that only repeat the numbers ("0", "1") say nothing, so the official order applies.
    names = names if names and not all(map(str.isdigit, names)) else objective.labels
    name = names[int(value)] if is_number and value in range(len(names)) else value
    if name not in objective.labels:
        choices = ", ".join(f"{index} or {label}" for index, label in enumerate(objective.labels))
        raise InputError(f"data: row {row} of {split} has the label {name!r}. {objective.task} takes {choices}.")
    return objective.labels.index(name)
