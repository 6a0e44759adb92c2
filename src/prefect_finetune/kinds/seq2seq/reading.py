"""From a dataset's files to sources and targets."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from prefect_finetune.data import examples
from prefect_finetune.data.examples import (
    as_two_columns,
    asked_columns,
    columns_called,
    has_labels,
    holds_texts,
    joined,
)
from prefect_finetune.data.reader.table import Table, file_error
from prefect_finetune.data.summary import ParsedDataset, RowLog
from prefect_finetune.formatting import listed
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import DatasetSchema

PAIRS = DatasetSchema(task="seq2seq", text_columns=["source"], labels=None, metrics=["rouge_l", "chrf", "bleu", "loss"])
LABEL = pa.large_string()

# Plain names, in order of preference.
_SOURCES = ("source", "src", "sourcetext", "inputtext", "dialogue", "article", "document", "mr", "text", "input")
_TARGETS = ("target", "tgt", "targettext", "summary", "summary1", "highlights", "translation", "reference", "ref")
_LIKELY_SOURCES = ("meaningrepresentation", "question", "prompt", "instruction")
_LIKELY_TARGETS = ("outputtext", "humanreference", "abstract", "output", "answer", "response", "completion")


def _first(table: Table, names: tuple[str, ...], taken: list[int]) -> list[int]:
    """A column of texts goes first: beside `text`, `source` may only say where a row is from."""
    found = [index for index in columns_called(table, names) if index not in taken]
    return sorted(found, key=lambda index: not holds_texts(table, index))[:1]


def holds_pairs(table: Table, options: Reading) -> bool:
    if len(table.columns) == 2 and all(name.startswith("translation.") for name in table.columns):
        return True
    targets = _first(table, _TARGETS, [])
    is_named = bool(targets and _first(table, _SOURCES, targets))
    return is_named and holds_texts(table, targets[0]) and not has_labels(table, options)


def _columns(table: Table, options: Reading) -> tuple[list[int], list[int]]:
    sources, targets = asked_columns(table, options)
    asked = sources + targets
    targets = targets or _first(table, _TARGETS + _LIKELY_TARGETS, sources)
    sources = sources or _first(table, _SOURCES + _LIKELY_SOURCES, targets)
    if len(table.columns) == 2 and (sources or targets):
        sources, targets = sources or [1 - targets[0]], targets or [1 - sources[0]]
    if sources and len(targets) == 1:
        return sources, targets
    both = None if asked else as_two_columns(table, "the source and the target")
    if both:
        return both
    raise file_error(
        table.name,
        f"its columns ({listed(table.columns, 30)}) are not called source and target, or the like. "
        "Set text_columns to the source's columns, and label_column to the one of the target.",
    )


def _pairs(table: Table, options: Reading, log: RowLog) -> Iterator[tuple[int, str, str]]:
    sources, targets = _columns(table, options)
    for row, cells in log.rows(table, sources + targets):
        source, target = joined(cells, sources), joined(cells, targets)
        if source and target:
            yield row, source, target
        else:
            log.skipped.add("has no target" if source else "has no source", table.name, row)


def read_pairs(splits: dict[str, list[Table]], options: Reading, scratch: Path) -> ParsedDataset:
    return examples.read_examples(splits, options, scratch, PAIRS, LABEL, _columns, _pairs)


def read_sources(tables: list[Table], options: Reading, scratch: Path) -> ParsedDataset:
    return examples.read_inputs(tables, options, scratch, PAIRS, LABEL, _SOURCES + _LIKELY_SOURCES)
