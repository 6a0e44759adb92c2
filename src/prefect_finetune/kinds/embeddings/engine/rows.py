"""Each of a row's texts is a sequence of its own, so a row with many negatives can span micro-batches and ranks."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from prefect_finetune.engine.texts import encode, marks
from prefect_finetune.engine.tokens import Sequences, append_arrays
from prefect_finetune.errors import InputError
from prefect_finetune.kinds.embeddings.engine.modules import Modules
from prefect_finetune.kinds.embeddings.search import POSITIVE, QUERY, Search

_TEXTS_AT_ONCE = 2000
_ARRAYS = ("sources", "roles", "texts.int", "groups.int")


def _without_prompt(text: str, prompts: list[str]) -> str:
    """A file may have the prompts already. One without a colon could start a text by chance, so that stays."""
    found = [prompt for prompt in prompts if ":" in prompt and text.startswith(prompt)]
    return text.removeprefix(max(found, key=len, default=""))


def tokenise_queries(file: Path, tokenizer: Any, modules: Modules, max_length: int, folder: Path) -> dict[str, int]:
    """A row to predict is there as a query and as a document, if their prompts differ."""
    queries, labels = pq.read_table(file, columns=["query", "label"]).to_pydict().values()
    counts = Counter(tokens=0)
    prompts = [modules.prompts["query"], *[modules.prompts["document"]] * 2]
    if None in labels:
        each = len(set(prompts))
        texts = [text for text in queries for _ in range(each)]
        rows, roles = divmod(np.arange(len(texts)), each)
        arrays = [rows, roles, np.array(list(map(bool, texts)))]
    else:
        search, texts = Search.of(queries, labels)
        rows, roles, *_ = arrays = [search.rows, search.roles, search.texts, search.groups]
        counts.update(alone=int((search.texts[roles == QUERY] == search.texts[roles == POSITIVE]).sum()))
        if counts["alone"] == len(queries):
            raise InputError(f"data: no query of {file.stem} has another text to find. Add rows, or check the columns.")
    append_arrays(folder, file.stem, {name: [array] for name, array in zip(_ARRAYS, arrays, strict=False)})
    cut = set()
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        places = range(start, min(start + _TEXTS_AT_ONCE, len(texts)))
        part = [prompts[roles[place]] + _without_prompt(texts[place], prompts) for place in places]
        part = list(map(str.lower, part)) if modules.lower_case else part
        encoded, too_long = encode(tokenizer, max_length, text=part)
        ids = [each or [tokenizer.pad_token_id] for each in encoded["input_ids"]]
        append_arrays(
            folder, file.stem, {"input_ids": ids, "lengths": [map(len, ids)], "cut": [marks(too_long, len(ids))]}
        )
        counts.update(tokens=sum(map(len, ids)))
        cut |= {rows[start + index] for index in too_long}
    return dict(counts, cut=len(cut))


class Texts(Sequences):
    @cached_property
    def search(self) -> Search:
        return Search(*(np.array(self._arrays[name], dtype=np.int64) for name in _ARRAYS))

    def has_text(self, sequence: int) -> bool:
        """Of a row to predict."""
        return bool(self._arrays["texts.int"][sequence])

    def fingerprints(self) -> Any:
        return self.search.texts[self.bounds[:-1]]
