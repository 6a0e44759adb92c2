"""Cross-validation: the folds of a dataset's training rows, which every model and baseline must share."""

import zlib
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prefect_finetune.spec.groups import Groups
from prefect_finetune.spec.references import DatasetInfo

FOLDS = 5
CROSS_VALIDATION = "cross_validation"
"""The split of all labelled rows, the training rows first. Each is scored by a model that has not learned it."""
CROSS_VALIDATED = (
    f"In {CROSS_VALIDATION}, each training row was answered by another model of this recipe, which had not learned it."
)
ANSWERS_FILE = "answers.parquet"
_ENOUGH_ROWS = 100
_ENOUGH_ROWS_PER_CLASS = 5


def folds_of(dataset: Path, info: DatasetInfo) -> NDArray[np.int64]:
    """Return the fold of each training row. A group stays together, and a class is dealt out evenly."""
    *texts, labels = (
        pq.read_table(dataset / "train.parquet", columns=[*info.text_columns, "label"]).to_pydict().values()
    )
    groups = Groups.read(dataset)
    prints = groups.prints if groups else np.array([zlib.crc32(repr(row).encode()) for row in zip(*texts, strict=True)])
    strata = np.array([min(label, default=0) for label in labels] if info.multi_label else labels)
    _, first, group = np.unique(prints, return_index=True, return_inverse=True)
    folds = np.empty(len(first), np.int64)
    folds[np.argsort(strata[first], kind="stable")] = np.arange(len(first)) % FOLDS
    return folds[group]


def is_too_small_to_decide(info: DatasetInfo) -> bool:
    """Whether the held-out rows are too few to tell two classifiers apart."""
    rows = info.splits[info.decision_split].labelled if info.decision_split else 0
    return rows < max(_ENOUGH_ROWS, _ENOUGH_ROWS_PER_CLASS * len(info.labels or ()))
