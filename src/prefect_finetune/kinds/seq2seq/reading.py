"""From a dataset's files to sources and targets."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from prefect_finetune.data import examples
from prefect_finetune.data.examples import (
    as_list,
    asked_columns,
    columns_called,
    has_labels,
    holds_prose,
    holds_real_lists,
    holds_texts,
    in_their_order,
    joined,
    judgement_columns,
    require_no_judgement,
    require_no_lists,
)
from prefect_finetune.data.reader.table import OR_TRANSFORM, Table, file_error
from prefect_finetune.data.summary import ParsedDataset, RowLog
from prefect_finetune.formatting import listed
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import DatasetSchema

PAIRS = DatasetSchema(task="seq2seq", text_columns=["source"], labels=None, metrics=["rouge_l", "chrf", "bleu", "loss"])
LABEL = pa.large_string()

# Plain names, in order of preference.
_SOURCES = ("source", "src", "sourcetext", "inputtext", "dialogue", "article", "document", "mr", "text", "input")
_TARGETS = (
    "target",
    "tgt",
    "targettext",
    "summary",
    "summary1",
    "highlights",
    "translation",
    "reference",
    "ref",
    "targets",
    "references",
    "refs",
    "summaries",
)
_LIKELY_SOURCES = ("meaningrepresentation", "question", "prompt", "instruction")
_LIKELY_TARGETS = ("outputtext", "humanreference", "abstract", "output", "answer", "response", "completion")


def _first(table: Table, names: tuple[str, ...], taken: list[int]) -> list[int]:
    """A column of texts goes first: beside `text`, `source` may only say where a row is from."""
    found = [index for index in columns_called(table, names) if index not in taken]
    return sorted(found, key=lambda index: not holds_texts(table, index))[:1]


def _languages(table: Table) -> list[int]:
    return [index for index, name in enumerate(table.columns) if name.startswith("translation.")]


def holds_pairs(table: Table, options: Reading) -> bool:
    sources, targets = asked_columns(table, options)
    languages = _languages(table)
    if len(languages) > 1 and set(sources + targets) <= set(languages):
        return True
    if targets:
        return set(targets) <= set(columns_called(table, _TARGETS)) and holds_prose(table, targets[0])
    targets = _first(table, _TARGETS, sources)
    if not (targets and (sources or _first(table, _SOURCES, targets))):
        return False
    return holds_texts(table, targets[0]) and not has_labels(table, options)


def _columns(table: Table, options: Reading) -> tuple[list[int], list[int]]:
    sources, targets = asked_columns(table, options)
    asked = sources + targets
    both = _languages(table) or list(range(len(table.columns)))
    if not set(asked) & set(_languages(table)):
        targets = targets or _first(table, _TARGETS + _LIKELY_TARGETS, sources)
        sources = sources or _first(table, _SOURCES + _LIKELY_SOURCES, targets)
    if len(both) == 2 and (sources or targets):
        rest = [index for index in both if index not in sources + targets][:1]
        sources = sources or rest
        targets = targets or rest
    if sources and targets:
        return sources, targets
    if len(both) == 2 and not asked:
        return in_their_order(table, both, "the source and the target")
    raise file_error(
        table.name,
        f"its columns ({listed(table.columns, 30)}) are not called source and target, or the like. "
        f"Set text_columns to the source's columns, and label_column to the target's. {OR_TRANSFORM}",
    )


def _references(cell: str, is_list: bool) -> list[Any]:
    items = as_list(cell) if is_list else None
    return [cell] if items is None else [item for item in items if item is not None]


def read_pairs(splits: dict[str, list[Table]], options: Reading, scratch: Path) -> ParsedDataset:
    """Each of a row's references makes a stored row. The schema's `multi_label` says that they are scored together."""
    has_several = False

    def pairs(table: Table, options: Reading, log: RowLog) -> Iterator[tuple[int, str, str]]:
        nonlocal has_several
        sources, targets = _columns(table, options)
        require_no_lists(table, sources)
        settles = f"label_column={table.columns[targets[0]]}"
        require_no_judgement(table, options, judgement_columns(table, sources + targets), settles)
        lists = {index: holds_real_lists(table, index) for index in targets}
        for row, cells in log.rows(table, sources + targets):
            source = joined(cells, sources)
            items = [item for index in targets for item in _references(cells[index], lists[index])]
            if not all(type(item) is str for item in items):
                problem = (
                    "its target is a list of other things than texts. Make it a text with transform=FILE.py:FUNCTION."
                )
                log.irregular(table, row, file_error(table.name, problem, row))
                continue
            references = list(dict.fromkeys(filter(None, map(str.strip, items))))
            if not (source and references):
                log.skipped.add("has no target" if source else "has no source", table.name, row)
                continue
            if references[1:]:
                has_several = True
                log.noted.add("had several references, each of which makes a row", table.name, row)
            yield from ((row, source, reference) for reference in references)

    parsed = examples.read_examples(splits, options, scratch, PAIRS, LABEL, _columns, pairs)
    return replace(parsed, schema=PAIRS.model_copy(update={"multi_label": has_several}))


def read_sources(tables: list[Table], options: Reading, scratch: Path) -> ParsedDataset:
    return examples.read_inputs(tables, options, scratch, PAIRS, LABEL, _SOURCES + _LIKELY_SOURCES)
