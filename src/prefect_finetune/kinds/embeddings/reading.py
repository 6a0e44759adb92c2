"""From a dataset's files to queries with their documents, or to texts with their classes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import pyarrow as pa

from prefect_finetune.data import examples, names
from prefect_finetune.data.columns import choose_columns
from prefect_finetune.data.examples import (
    as_list,
    asked_columns,
    columns_called,
    has_labels,
    holds_texts,
    in_their_order,
    joined,
    judgement_columns,
    require_no_judgement,
    require_no_lists,
    sample_of,
)
from prefect_finetune.data.reader.table import OR_TRANSFORM, Table, as_cell, file_error
from prefect_finetune.data.summary import ParsedDataset, RowLog, Tally, as_meant, data_rows
from prefect_finetune.errors import InputError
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
_BODIES = ("text", "content", "contents", "body", "passage", "passage_text")
"""The keys of a document that is an object."""
_MOST_GRADES = 12


class _Columns(NamedTuple):
    query: list[int]
    positive: int
    negatives: list[int]
    is_class: bool = False


def holds_queries(table: Table, options: Reading) -> bool:
    query, labels = asked_columns(table, options)
    if labels:
        are_documents = holds_texts(table, labels[0]) and not names.are_ids(sample_of(table, labels[0]))
        is_named = labels[0] in columns_called(table, _POSITIVES + _DOCUMENTS)
        return is_named and (are_documents or not _is_short(table, labels[0]))
    if not (query or columns_called(table, _QUERIES)) or columns_called(table, tuple(names.SURE_LABEL)):
        return False
    if set(query) & set(columns_called(table, _POSITIVES + _DOCUMENTS)):
        return False
    has_documents = columns_called(table, _DOCUMENTS) and not columns_called(table, _ANSWERS)
    return bool(columns_called(table, _POSITIVES) or (has_documents and not has_labels(table, options)))


def _is_short(table: Table, column: int) -> bool:
    return mean(map(names.words, sample_of(table, column) or [""])) <= 4


def _is_class(table: Table, column: int) -> bool:
    """An answer that many questions share is still a document."""
    if column in columns_called(table, _POSITIVES + _DOCUMENTS + _ANSWERS) or holds_texts(table, column):
        return False
    return _is_short(table, column)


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
                "its pairs have labels or scores, so some may not belong together. Keep those that do with "
                "transform=FILE.py:FUNCTION. Or set text_columns to the query and label_column to the document, which "
                "makes negatives of the pairs that are marked 0 or false, and positives of all others.",
            )
        return _Columns(choice.texts, choice.labels[0], [], _is_class(table, choice.labels[0]))
    if len(table.columns) == 2 and len(query) == 1:
        return _Columns(query, 1 - query[0], [])
    if len(table.columns) == 2:
        in_their_order(table, [0, 1], "the query and its document")
        return _Columns([0], 1, [])
    raise file_error(
        table.name,
        f"its columns ({listed(table.columns, 30)}) are in no layout for embeddings, such as query and positive, or "
        "text and label. Set text_columns to the query, and label_column to its document or its label. " + OR_TRANSFORM,
    )


def _document(item: Any) -> str:
    if isinstance(item, list):
        raise InputError("a document is a list. Join its parts with transform=FILE.py:FUNCTION.")
    if not isinstance(item, dict):
        return as_cell(item).strip()
    bodies = [as_cell(item[key]) for key in _BODIES if key in item]
    if not bodies:
        problem = f"a document has the keys {listed(list(map(str, item)))}, and none is known as its body."
        raise InputError(f'{problem} Call that "text", in the file or with transform=FILE.py:FUNCTION.')
    return f"{as_cell(item.get('title'))} {max(bodies, key=bool)}".strip()


def _documents(cell: str, is_list: bool) -> list[str]:
    items = as_list(cell) if is_list else None
    return list(filter(None, map(_document, [cell] if items is None else items)))


def _require_no_ids(table: Table, column: int, is_list: bool) -> None:
    items = (item for cell in sample_of(table, column) for item in (as_list(cell) or [] if is_list else [cell]))
    values = [as_cell(item) for item in items]
    if names.are_ids(values):
        problem = (
            f"column {quoted(table.columns[column])} holds ids such as {quoted(values[0])}, and a model reads texts."
        )
        remedy = "Look them up with transform=FILE.py:FUNCTION, or give the folder if the file is BEIR's."
        raise file_error(table.name, f"{problem} {remedy}")


def _grade(cell: str) -> float | None:
    mark = cell.strip().casefold()
    if mark in names.YES | names.NO:
        return float(mark in names.YES)
    try:
        return float(mark) if names.is_number(mark) else None
    except ValueError:
        return None


def _is_irrelevant(cell: str) -> bool:
    grade = _grade(cell)
    return grade is not None and grade <= 0


def _are_grades(marks: set[str]) -> bool:
    """Whether they are a few whole numbers, among them one for pairs that do not belong together."""
    grades = {grade for grade in map(_grade, marks) if grade is not None}
    return len(marks) <= _MOST_GRADES and all(map(float.is_integer, grades)) and len(grades) > 1 and min(grades) <= 0


def _are_flags(marks: set[str]) -> bool:
    return bool(marks & names.NO and marks & names.YES) and marks <= {"", *names.YES, *names.NO}


def _relevance_column(table: Table, options: Reading, columns: _Columns) -> int | None:
    """Return the column that says which pairs do not belong together. One that only may say so is refused."""
    documents = [columns.positive, *columns.negatives]
    used = [*columns.query, *documents]
    marks = {index: set[str]() for index in range(len(table.columns)) if index not in used}
    for _, cells in data_rows(table, Tally()) if marks else ():
        for index, seen in marks.items():
            if len(seen) <= _MOST_GRADES:
                seen.add(cells[index].strip().casefold())
    for index in columns_called(table, ("label", *sorted(names.JUDGEMENTS))):
        if index in marks and _are_grades(marks[index]):
            return index
    flags = [index for index, seen in marks.items() if _are_flags(seen)]
    settles = f"label_column={','.join(table.columns[index] for index in documents)}"
    require_no_judgement(table, options, sorted({*flags, *judgement_columns(table, used)}), settles)
    return None


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def _irrelevant(table: Table, columns: _Columns, relevance: int | None) -> dict[str, list[str]]:
    """Return the documents that were judged not to answer each query."""
    found = defaultdict[str, list[str]](list)
    if relevance is not None:
        for _, cells in data_rows(table, Tally()):
            document = as_meant(table, cells[columns.positive]).strip()
            if document and _is_irrelevant(cells[relevance]):
                found[_folded(joined(cells, columns.query))].append(document)
    return found


def _rows(table: Table, options: Reading, log: RowLog) -> Iterator[tuple[int, str, dict[str, Any]]]:
    columns = _find_columns(table, options)
    query, positive, negatives, is_class = columns
    # By the column, since a single document may look like a list, as code does.
    lists = {n: all(as_list(cell) is not None for cell in sample_of(table, n)) for n in (positive, *negatives)}
    require_no_lists(table, query)
    for index in [] if is_class else [*query, positive, *negatives]:
        _require_no_ids(table, index, lists.get(index, False))
    relevance = None if is_class or lists[positive] else _relevance_column(table, options, columns)
    irrelevant = _irrelevant(table, columns, relevance)
    for row, cells in log.rows(table, [*query, positive, *negatives, *([] if relevance is None else [relevance])]):
        text = joined(cells, query)
        if relevance is not None and _grade(cells[relevance]) is None:
            log.skipped.add("was not judged", table.name, row)
            continue
        if relevance is not None and _is_irrelevant(cells[relevance]):
            log.noted.add(f"had a pair that {quoted(table.columns[relevance])} makes a negative", table.name, row)
            continue
        try:
            found = _documents(cells[positive], lists[positive])
            others = [each for index in negatives for each in _documents(cells[index], lists[index])]
            if is_class and found[1:]:
                raise InputError(f"it has several labels ({quoted(cells[positive])}). Keep one.")
        except InputError as error:
            log.irregular(table, row, file_error(table.name, str(error), row))
            continue
        if not (text and found):
            log.skipped.add(f"has no {'label' if is_class else 'positive'}" if text else "has no text", table.name, row)
            continue
        for each in found:
            if is_class:
                yield row, text, {"class": _folded(each)}
            else:
                yield row, text, {"positive": each, "negatives": others + irrelevant.get(_folded(text), [])}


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
