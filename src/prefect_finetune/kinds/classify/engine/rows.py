"""A split's rows as tokens, and padded tensors of any of them."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.strategy.ranks import send
from prefect_finetune.engine.tokens import Tokens
from prefect_finetune.spec.references import DatasetSchema

Labels = NDArray[np.floating[Any]]


def read_labels(folder: Path, split: str, schema: DatasetSchema) -> Labels:
    """[rows] of class indices or regression targets, or [rows, classes] of 0 and 1. NaN where a row has no label."""
    column = pq.read_table(folder / f"{split}.parquet", columns=["label"])["label"].combine_chunks()
    if not schema.multi_label:
        return np.array(column.to_numpy(zero_copy_only=False), dtype=np.float64)
    marks = np.zeros((len(column), len(schema.labels or ())), dtype=np.float16)
    marks[pc.list_parent_indices(column).to_numpy(), pc.list_flatten(column).to_numpy()] = 1
    marks[column.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return marks


def has_label(labels: Labels) -> NDArray[np.bool_]:
    known: NDArray[np.bool_] = ~np.isnan(labels if labels.ndim == 1 else labels[:, 0])
    return known


def named_column(schema: DatasetSchema, labels: NDArray[np.int64]) -> Any:
    """Return classes, in the shape that `read_labels` gives them, as an Arrow column of their names."""
    names = schema.labels or []
    if schema.multi_label:
        return pa.array([[names[index] for index in row.nonzero()[0]] for row in labels], pa.list_(pa.string()))
    return pa.array(names).take(labels)


class Rows(Tokens):
    def __init__(
        self, dataset: Path, tokens: Path, split: str, schema: DatasetSchema, tokenizer: Any, least_width: int
    ) -> None:
        super().__init__(tokens, split)
        self.labels = read_labels(dataset, split, schema)
        self._has_classes = schema.labels is not None
        self._padding = {"input_ids": tokenizer.pad_token_id, "token_type_ids": tokenizer.pad_token_type_id}
        self._pad_left = tokenizer.padding_side == "left"
        self._least_width = least_width

    def strata(self) -> Indices:
        if self.labels.ndim > 1:  # a row counts under the rarest of its labels
            return np.asarray((self.labels / (self.labels.sum(axis=0, dtype=np.float32) + 1)).argmax(axis=1))
        return self.labels.astype(np.int64) if self._has_classes else super().strata()

    def arrays(self, rows: Indices) -> dict[str, Indices]:
        """Each of the model's inputs, with the rows end to end."""
        return {name: self.joined(rows, name) for name in self._arrays}

    def inputs(self, rows: Indices, device: torch.device) -> dict[str, torch.Tensor]:
        """The model's keyword arguments, each [rows, longest row]."""
        lengths = self.lengths[rows, None]
        width = max(self._least_width, int(lengths.max()))
        positions = np.arange(width) - (width - lengths if self._pad_left else 0)
        real = (positions >= 0) & (positions < lengths)
        sources = (self._starts[rows, None] + positions)[real]
        arrays = {"attention_mask": real.astype(np.int64)}
        for name, tokens in self._arrays.items():
            arrays[name] = np.full(real.shape, self._padding.get(name, 0), dtype=np.int64)
            arrays[name][real] = tokens[sources]
        return {name: send(array, device) for name, array in arrays.items()}
