"""From a dataset's files to queries with their documents, or to texts with their classes."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import pyarrow as pa

from prefect_finetune.data import examples, names
from prefect_finetune.data.columns import choose_columns
from prefect_finetune.data.examples import (
    as_list,
    as_two_columns,
    asked_columns,
    columns_called,
    has_labels,
    holds_texts,
    joined,
    sample_of,
)
from prefect_finetune.data.reader.table import Table, as_cell, file_error
from prefect_finetune.data.summary import ParsedDataset, RowLog
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import DatasetSchema

QUERIES = DatasetSchema(
    task="embeddings", text_columns=["query"], labels=None, metrics=["ndcg_at_10", "mrr", "recall_at_10"]
)
LABEL = pa.struct({"positive": pa.large_string(), "negatives": pa.list_(pa.large_string()), "class": pa.string()})
"""A row has a positive or a class."""

# Plain names, in order of preference.
_QUERIES = ("query", "anchor", "question", "intent")
_POSITIVES = ("positive", "pos", "positives", "positivepassages", "positivectxs")
_DOCUMENTS = ("passage", "document", "code", "snippet")
_ANSWERS = ("answer", "response", "output", "completion")
_NEGATIVE = re.compile(r"(hard)?neg(ative)?s?(passages|ctxs|\d+)?")


class _Columns(NamedTuple):
    query: list[int]
    positive: int
    negatives: list[int]
    is_class: bool = False


def holds_queries(table: Table, options: Reading) -> bool:
    if not columns_called(table, _QUERIES) or columns_called(table, tuple(names.SURE_LABEL)):
        return False
    has_documents = columns_called(table, _DOCUMENTS) and not columns_called(table, _ANSWERS)
    return bool(columns_called(table, _POSITIVES) or (has_documents and not has_labels(table, options)))


def _is_class(table: Table, column: int) -> bool:
    """An answer that many questions share is still a document."""
    if column in columns_called(table, _POSITIVES + _DOCUMENTS + _ANSWERS) or holds_texts(table, column):
        return False
    return mean(map(names.words, sample_of(table, column) or [""])) <= 4


def _find_columns(table: Table, options: Reading) -> _Columns:
    query, labels = asked_columns(table, options)
    query = query or [index for index in columns_called(table, _QUERIES) if index not in labels][:1]
    negatives = [index for index, name in enumerate(table.columns) if _NEGATIVE.fullmatch(names.plain(name))]
    if labels:
        query = query or choose_columns(table, Reading(label_column=str(labels[0] + 1))).texts
        return _Columns(query, labels[0], labels[1:], not labels[1:] and _is_class(table, labels[0]))
    known = [n for n in columns_called(table, (*_POSITIVES, *_DOCUMENTS, *_ANSWERS, "context")) if n not in query]
    is_pair = bool(query and known)
    if is_pair and not columns_called(table, ("label", "score")):
        return _Columns(query, known[0], negatives)
    if is_pair or has_labels(table, options):
        choice = None if is_pair else choose_columns(table, options)
        if not choice or len(choice.texts) > 1:
            raise file_error(
                table.name,
                "its pairs have labels or scores, so some may not belong together. Keep those that do, and set "
                "text_columns to the query and label_column to the document.",
            )
        return _Columns(choice.texts, choice.labels[0], [], _is_class(table, choice.labels[0]))
    if len(table.columns) == 2 and len(query) == 1:
        return _Columns(query, 1 - query[0], [])
    if as_two_columns(table, "the query and its document"):
        return _Columns([0], 1, [])
    raise file_error(
        table.name,
        f"its columns ({listed(table.columns, 30)}) are in no layout for embeddings, such as query and positive, or "
        "text and label. Set text_columns to the query, and label_column to its document or its label.",
    )


def _documents(cell: str, is_list: bool) -> list[str]:
    def text(item: Any) -> str:
        parts = (item.get("title"), item.get("text")) if isinstance(item, dict) else (item,)
        return " ".join(map(as_cell, parts)).strip()

    items = as_list(cell) if is_list else None
    return list(filter(None, map(text, [cell] if items is None else items)))


def _rows(table: Table, options: Reading, log: RowLog) -> Iterator[tuple[int, str, dict[str, Any]]]:
    query, positive, negatives, is_class = _find_columns(table, options)
    # By the column, since a single document may look like a list, as code does.
    lists = {n: all(as_list(cell) is not None for cell in sample_of(table, n)) for n in (positive, *negatives)}
    for row, cells in log.rows(table, [*query, positive, *negatives]):
        text = joined(cells, query)
        found = _documents(cells[positive], lists[positive])
        others = [each for index in negatives for each in _documents(cells[index], lists[index])]
        if not (text and found):
            log.skipped.add(f"has no {'label' if is_class else 'positive'}" if text else "has no text", table.name, row)
            continue
        if is_class and found[1:]:
            raise file_error(table.name, f"it has several labels ({quoted(cells[positive])}). Keep one.", row)
        for each in found:
            label = (
                {"class": " ".join(each.casefold().split())} if is_class else {"positive": each, "negatives": others}
            )
            yield row, text, label


def _shown_columns(table: Table, options: Reading) -> tuple[list[int], list[int]]:
    columns = _find_columns(table, options)
    return columns.query, [columns.positive, *columns.negatives]


def read_queries(splits: dict[str, list[Table]], options: Reading, scratch: Path) -> ParsedDataset:
    return examples.read_examples(splits, options, scratch, QUERIES, LABEL, _shown_columns, _rows)


def read_texts(tables: list[Table], options: Reading, scratch: Path) -> ParsedDataset:
    """Whether a file's queries or its documents are wanted is for the user to say, if it has both."""
    found = columns_called(tables[0], ("text", *_QUERIES, *_POSITIVES, *_DOCUMENTS))
    if found[1:] and not options.text_columns:
        both = listed([tables[0].columns[index] for index in found])
        raise file_error(tables[0].name, f"{both} could each be the text to embed. Set text_columns to one.")
    return examples.read_inputs(tables, options, scratch, QUERIES, LABEL, (*_QUERIES, *_POSITIVES, *_DOCUMENTS))
