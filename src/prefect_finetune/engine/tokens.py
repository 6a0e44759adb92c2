"""Tokenising a dataset once per tokenizer and length. The store keeps the result, and ranks map it from disk."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.model import ModelFiles
from prefect_finetune.engine.session import Session
from prefect_finetune.keys import digest, tokens_key
from prefect_finetune.spec.references import DatasetInfo, DatasetRef
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import look_up, point

_CHUNK_ROWS = 1000
_TYPES = {"lengths": "<i4", "input_ids": "<i4"}
_OTHER_TYPE = "u1"
"""Of token_type_ids and their like."""


def _identity(files: ModelFiles) -> str:
    """The same for a base model and the models trained from it, whose tokenizer files differ in small ways."""
    tokenizer = files.tokenizer
    if not tokenizer.is_fast:
        return files.source.version
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    settings = [tokenizer.truncation_side, tokenizer.model_input_names, tokenizer.split_special_tokens]
    return digest([type(tokenizer).__name__, rules, settings])


def tokenise(
    dataset: Path, split: str, info: DatasetInfo, tokenizer: Any, max_length: int, folder: Path
) -> dict[str, int]:
    """Write one split's tokens, a chunk at a time. Returns how many there are, and how many rows were cut."""
    tokens = cut = 0
    with pq.ParquetFile(dataset / f"{split}.parquet", pre_buffer=False) as file:
        for chunk in file.iter_batches(_CHUNK_ROWS, columns=info.text_columns, use_threads=False):
            texts = [chunk[name].to_pylist() for name in info.text_columns]
            encoded = dict(tokenizer(*texts, truncation=True, max_length=max_length, return_attention_mask=False))
            lengths = list(map(len, encoded["input_ids"]))
            tokens += sum(lengths)
            if full := [row for row, length in enumerate(lengths) if length == max_length]:
                longer = tokenizer(
                    *([column[row] for row in full] for column in texts), truncation=True, max_length=max_length + 1
                )
                cut += sum(len(ids) > max_length for ids in longer["input_ids"])
            for name, values in (encoded | {"lengths": [lengths]}).items():
                with (folder / f"{split}-{name}").open("ab") as output:
                    output.write(np.fromiter(chain.from_iterable(values), _TYPES.get(name, _OTHER_TYPE)).tobytes())
    return {"tokens": tokens, "cut": cut}


def read_tokens(folder: Path, split: str) -> tuple[Indices, dict[str, NDArray[Any]]]:
    arrays: dict[str, NDArray[Any]] = {}
    for file in folder.glob(f"{split}-*"):
        name = file.name.removeprefix(f"{split}-")
        kind = _TYPES.get(name, _OTHER_TYPE)
        arrays[name] = np.memmap(file, kind, "r") if file.stat().st_size else np.zeros(0, kind)
    return np.array(arrays.pop("lengths"), dtype=np.int64), arrays


def stored_tokens(store: Store, dataset: DatasetRef, files: ModelFiles, max_length: int, session: Session) -> Artifact:
    key = tokens_key(dataset.id, _identity(files), max_length)
    if found := look_up(store, [key]).artifact:
        return found
    with store.backend.lock(key.digest, lambda: session.note("Another run is tokenising these rows.")):
        if found := look_up(store, [key]).artifact:
            return found
        rows, folder = (
            store.fetch(store.load(f"datasets/{dataset.id}"), session.folder / "texts"),
            session.folder / "tokenised",
        )
        folder.mkdir()
        session.note(f"Tokenising {sum(split.rows for split in dataset.info.splits.values()):,} rows.")
        counts = {s: tokenise(rows, s, dataset.info, files.tokenizer, max_length, folder) for s in dataset.info.splits}
        # Two datasets can have the same tokens and differ in what was cut, so the counts are part of the id.
        (folder / "counts.json").write_text(json.dumps(counts))
        artifact = store.publish("encoding", files_in(folder), counts)
        point(store, key, artifact)
        return artifact
