"""A split's rows as tokens, and padded tensors of any of them."""

from collections import defaultdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.spec.references import DatasetInfo


def read_labels(folder: Path, split: str) -> NDArray[np.float64]:
    """Class indices in the dataset's order, or regression targets. NaN where a row has no label."""
    column = pq.read_table(folder / f"{split}.parquet", columns=["label"])["label"]
    return np.asarray(column.to_numpy(), dtype=np.float64)


class Rows:
    def __init__(
        self, folder: Path, split: str, info: DatasetInfo, tokenizer: Any, max_length: int, chunks: int | None = None
    ) -> None:
        """`chunks` limits the reading to that many thousands of rows, as a sample."""
        self.labels = read_labels(folder, split)
        self._padding = {"input_ids": tokenizer.pad_token_id, "token_type_ids": tokenizer.pad_token_type_id}
        self._pad_left = tokenizer.padding_side == "left"
        pieces: dict[str, list[NDArray[np.int32]]] = defaultdict(list)
        lengths: list[int] = []
        file = pq.ParquetFile(folder / f"{split}.parquet")
        for chunk in islice(file.iter_batches(1000, columns=info.text_columns), chunks):
            texts = [chunk[name].to_pylist() for name in info.text_columns]
            encoded = tokenizer(*texts, truncation=True, max_length=max_length, return_attention_mask=False)
            lengths += map(len, encoded["input_ids"])
            for name, values in encoded.items():
                pieces[name].append(np.fromiter(chain.from_iterable(values), dtype=np.int32))
        # All rows end to end: row i is tokens[starts[i] : starts[i] + lengths[i]].
        self._tokens = {name: np.concatenate(parts) for name, parts in pieces.items()}
        self.lengths = np.array(lengths, dtype=np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def inputs(self, rows: Indices, device: torch.device) -> dict[str, torch.Tensor]:
        """The model's keyword arguments, each [rows, longest row]."""
        lengths = self.lengths[rows, None]
        width = max(1, int(lengths.max()))
        positions = np.arange(width) - (width - lengths if self._pad_left else 0)
        real = (positions >= 0) & (positions < lengths)
        sources = (self._starts[rows, None] + positions)[real]
        arrays = {"attention_mask": real.astype(np.int64)}
        for name, tokens in self._tokens.items():
            arrays[name] = np.full(real.shape, self._padding.get(name, 0), dtype=np.int64)
            arrays[name][real] = tokens[sources]
        return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
