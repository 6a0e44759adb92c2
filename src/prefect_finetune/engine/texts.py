"""Plain texts as tokens."""

import re
from pathlib import Path
from typing import Any

from tokenizers import Regex, models, pre_tokenizers

from prefect_finetune.engine.tokens import append_arrays, chunks_of


def keep_text_as_text(tokenizer: Any) -> None:
    """Let no text be read as a special token, such as `</s>`."""
    tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = True  # the second is stored
    if tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.model, models.Unigram):
        backend = tokenizer.backend_tokenizer
        # Its vocabulary holds them as ordinary pieces too, so they are cut after their first letter.
        starts = (f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in sorted(tokenizer.all_special_tokens))
        cut = pre_tokenizers.Split(Regex("|".join(starts)), "merged_with_previous")
        backend.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [backend.pre_tokenizer]), cut])


def encode(tokenizer: Any, max_length: int, **columns: list[str]) -> tuple[dict[str, list[list[int]]], set[int]]:
    """Return the tokenizer's arrays and the rows that were cut. `columns` are its `text`, `text_target` and so on."""
    encoded = dict(tokenizer(**columns, truncation=True, max_length=max_length, return_attention_mask=False))
    full = [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) == max_length]
    if not full:
        return encoded, set()
    again = {name: [column[row] for row in full] for name, column in columns.items()}
    longer = tokenizer(**again, truncation=True, max_length=max_length + 1)["input_ids"]
    return encoded, {row for row, ids in zip(full, longer, strict=True) if len(ids) > max_length}


def marks(chosen: set[int], rows: int) -> list[int]:
    return [row in chosen for row in range(rows)]


def tokenise(file: Path, columns: list[str], tokenizer: Any, max_length: int, folder: Path) -> dict[str, int]:
    """Write one split's tokens, a chunk at a time. Returns how many there are, and how many rows were cut."""
    tokens = cut = 0
    for texts in chunks_of(file, columns):
        encoded, too_long = encode(tokenizer, max_length, **dict(zip(("text", "text_pair"), texts, strict=False)))
        lengths = list(map(len, encoded["input_ids"]))
        tokens = tokens + sum(lengths)
        cut = cut + len(too_long)
        append_arrays(folder, file.stem, encoded | {"lengths": [lengths], "cut": [marks(too_long, len(lengths))]})
    return {"tokens": tokens, "cut": cut}
