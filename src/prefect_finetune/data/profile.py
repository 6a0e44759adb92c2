"""What `finetune/auto` needs to know of a dataset, from a sample and without a tokenizer."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_finetune.data.tables import read_rows
from prefect_finetune.spec.records import Audit
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note, fetched

_SAMPLE_ROWS = 2000
_BYTES_PER_TOKEN = 4
_SPECIAL_TOKENS = 3


@dataclass(frozen=True)
class Profile:
    info: DatasetInfo
    audit: Audit
    tokens: NDArray[np.float64]
    """Of each sampled row, by estimate."""
    is_english: bool

    @property
    def rows(self) -> int:
        return self.info.splits["train"].rows


def is_english(texts: list[str]) -> bool:
    """In English prose, about a third of the longer words are among a few hundred; elsewhere, next to none."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    text = " ".join(each[:1000] for each in texts).lower()
    words = re.findall(r"[^\W\d_]{3,}", text)
    letters = list(filter(str.isalpha, text))
    is_latin = sum(map(str.isascii, letters)) >= 0.95 * len(letters)
    return is_latin and sum(word in ENGLISH_STOP_WORDS for word in words) >= 0.15 * len(words)


def profile(store: Store, dataset: Artifact, texts_of: Callable[[list[str], Any], list[str]]) -> Profile:
    """`texts_of` gives all that a model reads of a stored row's texts and label."""
    info = dataset.as_dataset.info
    audit = dataset.as_dataset.audit
    assert audit
    with fetched(store, dataset, "train.parquet") as file:
        sample = islice(read_rows(file), 0, None, math.ceil(info.splits["train"].rows / _SAMPLE_ROWS))
        texts = [" ".join(texts_of(texts, label)) for *texts, label, _ in sample]
    tokens = np.array([len(text.encode()) / _BYTES_PER_TOKEN + _SPECIAL_TOKENS for text in texts])
    # It needs scikit-learn, which is slow to load, and a cached run needs that for nothing else.
    in_english = cached_note(store, dataset.path, "english", lambda: is_english(texts), bool)
    return Profile(info, audit, tokens, in_english)
