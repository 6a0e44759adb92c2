"""From a dataset's files to texts and their entities."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa

from prefect_finetune.data.columns import choose_columns
from prefect_finetune.data.examples import as_list, asked_columns, columns_called, holds_lists, read_examples, sample_of
from prefect_finetune.data.names import TOKEN_NAMES, is_number, plain
from prefect_finetune.data.reader.table import Row, Table, as_cell, as_json, file_error
from prefect_finetune.data.studio import annotations_in
from prefect_finetune.data.summary import ParsedDataset, RowLog, Tally, data_rows
from prefect_finetune.data.unlabelled import RowReader, read_unlabelled
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.kinds.tokens import TagNames, layouts
from prefect_finetune.kinds.tokens.layouts import Layout, holds_iob, items_in, require_layout, sentences
from prefect_finetune.kinds.tokens.spans import BY_CHARACTER, BadSpan, counting_of, read_span, spans_among
from prefect_finetune.kinds.tokens.tags import (
    Entity,
    Tag,
    are_suffixed,
    as_prefixed,
    entities_of,
    has_prefix,
    parse_tag,
)
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import DatasetSchema

TASK = "tokens"
LABEL = pa.list_(pa.struct({"start": pa.int64(), "end": pa.int64(), "label": pa.string()}))
_MOST_TYPES = 1000
Marked = Iterator[tuple[int, str, list[Entity]]]


def _schema(has_tokens: bool) -> DatasetSchema:
    """The column `tokens` has a single space between the user's tokens, and `text` is as it came."""
    column = "tokens" if has_tokens else "text"
    return DatasetSchema(task=TASK, text_columns=[column], labels=None, metrics=["f1", "precision", "recall"])


def holds_entities(table: Table, options: Reading) -> bool:
    if layouts.is_conll_file(table):
        return True
    layout = layouts.find_layout(table, options)
    if not layout or not layout.marks:
        return False
    has_lists = layout.form == "lists" and holds_lists(table, layout.text) and holds_lists(table, layout.marks[0])
    if layout.form == "spans" or has_lists:
        return True
    has_a_tag_each = layout.form == "lines" or any(items_in(cell)[1:] for cell in sample_of(table, layout.marks[0]))
    return has_a_tag_each and holds_iob(table, layout.marks[0])


def _words(tokens: list[Any]) -> list[str]:
    """A token stays one word, even if it is empty or has spaces."""
    return [as_cell(token).replace(" ", "\xa0") or "\xa0" for token in tokens]


class _Tags:
    """What one table's tags mean."""

    def __init__(self, table: Table, column: int, options: Reading) -> None:
        self._file = table.name
        self._names = options.part(TagNames).tag_names or table.class_names.get(table.columns[column]) or []
        seen = set(self._names or (as_cell(tag) for cell in sample_of(table, column) for tag in items_in(cell)))
        self._suffixed = are_suffixed(seen)
        seen = set(map(as_prefixed, seen)) if self._suffixed else seen
        self._prefixed = 2 * sum(map(has_prefix, seen)) >= len(seen)
        self._in_runs = bool(seen & {"O", "o"})

    def read(self, value: Any, row: int) -> Tag:
        name = as_cell(value).strip()
        if is_number(name):
            if not (name.isdecimal() and int(name) < len(self._names)):
                problem = f"the tag {name} is a number without a name."
                raise file_error(self._file, f"{problem} Set tag_names to all, from 0 on, as in O,B-PER,I-PER.", row)
            name = self._names[int(name)]
        name = as_prefixed(name) if self._suffixed else name
        if not name or (self._prefixed and name.upper() != "O" and not has_prefix(name)):
            raise file_error(self._file, f"{quoted(name)} is no tag like the others. Write O, B-TYPE or I-TYPE.", row)
        return parse_tag(name, self._in_runs)


def _marked(tokens: list[Any], tags: list[Tag]) -> tuple[str, list[Entity]]:
    edges = accumulate((len(word) + 1 for word in _words(tokens)), initial=0)
    places = [(start, after - 1) for start, after in pairwise(edges)]
    return " ".join(_words(tokens)), list(entities_of(tags, places))


def _tagged_lines(table: Table, layout: Layout, meaning: _Tags, log: RowLog) -> Marked:
    read = [layout.text, layout.marks[0]]
    count = 0
    for group in sentences(table, log.rows(table, read, verbatim=True), read):
        count += 1
        first, last = group[0][0], group[-1][0]
        if any(line in table.faults for line in range(first - 1, last + 2)):
            continue  # the log counts the line, and its sentence goes with it
        tokens = []
        tags = []
        try:
            for row, cells in group:
                if cells[layout.text].strip():
                    tokens.append(cells[layout.text].strip(" "))
                    tags.append(meaning.read(cells[layout.marks[0]], row))
                else:
                    log.skipped.add("has a blank token", table.name, row)
        except InputError as error:
            log.irregular(table, first, error)
            continue
        yield first, *_marked(tokens, tags)
    log.require_regular(table, count)


def _tagged_lists(table: Table, layout: Layout, meaning: _Tags, log: RowLog) -> Marked:
    for row, cells in log.rows(table, [layout.text, layout.marks[0]], verbatim=True):
        tokens = items_in(cells[layout.text])
        names = items_in(cells[layout.marks[0]])
        try:
            if len(tokens) != len(names):
                problem = f"it has {len(tokens):,} tokens and {len(names):,} tags."
                raise file_error(table.name, f"{problem} Give each token one tag, or check the columns.", row)
            tags = [meaning.read(name, row) for name in names]
        except InputError as error:
            log.irregular(table, row, error)
            continue
        yield row, *_marked(tokens, tags)


def _tagged(table: Table, layout: Layout, options: Reading, log: RowLog) -> Marked:
    if layout.marks[1:]:
        taken, *others = (table.columns[index] for index in layout.marks)
        warning = f"{table.name}: column {quoted(taken)} is taken for the tags, rather than {listed(others)}."
        table.warnings.append(f"{warning} If that is wrong, set label_column.")
    read = _tagged_lines if layout.form == "lines" else _tagged_lists
    return read(table, layout, _Tags(table, layout.marks[0], options), log)


def _spanned(table: Table, layout: Layout, log: RowLog) -> Marked:
    name = table.name
    column = layout.marks[0]
    verdicts = columns_called(table, ("answer",))
    is_task = plain(table.columns[column]) == "annotations" and '"result"' in "".join(sample_of(table, column))
    try:
        counting = counting_of((cells[layout.text], _first_spans(cells[column], is_task)) for _, cells in table.rows())
    except BadSpan as error:
        raise file_error(name, str(error)) from None
    if counting != BY_CHARACTER:
        table.warnings.append(f"{name}: its offsets fit the words if counted {counting.description}, and are read so.")
    for row, cells in log.rows(table, [layout.text, column], verbatim=True):
        try:
            annotations = _annotations(cells[column], is_task)
            if not annotations or any(cells[index].strip() in ("reject", "ignore") for index in verdicts):
                log.skipped.add("was not annotated, or not accepted", name, row)
                continue
            entities = sorted({read_span(item, cells[layout.text], counting) for item in annotations[0]})
        except BadSpan as error:
            log.irregular(table, row, file_error(name, str(error), row))
            continue
        if annotations[1:]:
            log.noted.add("had several annotations, of which the ground truth or else the first is read", name, row)
        if any(one[1] > other[0] for one, other in pairwise(entities)):
            log.skipped.add("has overlapping entities, and a token can have only one tag", name, row)
        else:
            yield row, cells[layout.text], entities


def _annotations(cell: str, is_task: bool) -> list[list[Any]]:
    """Return each annotator's spans."""
    items = as_list(cell.strip() or "[]")
    if items is None:
        raise BadSpan('its spans should be a list, such as [[0, 5, "PER"]].')
    return list(map(spans_among, annotations_in(items))) if is_task else [items]


def _first_spans(cell: str, is_task: bool) -> list[Any]:
    try:
        return next(iter(_annotations(cell, is_task)), [])
    except BadSpan:  # it is reported with its row
        return []


def read_entities(splits: dict[str, list[Table]], options: Reading, scratch: Path) -> ParsedDataset:
    spellings = dict[str, str]()
    counts = Counter[str]()

    def columns(table: Table, options: Reading) -> tuple[list[int], list[int]]:
        layout = require_layout(table, options)
        return [layout.text], layout.marks[:1]

    def rows(table: Table, options: Reading, log: RowLog) -> Iterator[tuple[int, str, list[Entity]]]:
        layout = require_layout(table, options)
        marked = _spanned(table, layout, log) if layout.form == "spans" else _tagged(table, layout, options, log)
        for row, text, found in marked:
            entities = [(start, end, spellings.setdefault(label.casefold(), label)) for start, end, label in found]
            counts.update(label for *_, label in entities)
            if len(counts) > _MOST_TYPES:
                raise file_error(table.name, f"it has over {_MOST_TYPES:,} types of entity. Check label_column.", row)
            if text.strip():
                yield row, text, entities
            else:
                log.skipped.add("has no text", table.name, row)

    first = next(iter(splits.values()))[0]
    schema = _schema(require_layout(first, options).form != "spans")
    parsed = read_examples(splits, options, scratch, schema, LABEL, columns, rows)
    if not counts:
        raise file_error(first.name, "no entity is marked in it. Check label_column.")
    summary = parsed.summary.model_copy(update={"labels": dict(sorted(counts.items()))})
    return replace(parsed, summary=summary, schema=schema.model_copy(update={"labels": sorted(counts)}))


def _as_lists(table: Table, options: Reading) -> Table:
    """Make a row of each sentence, if the table has one for each token."""
    column = layouts.token_column(table, options)
    if column is None:
        return table

    def rows() -> Iterator[Row]:
        for group in sentences(table, data_rows(table, Tally()), [column]):
            yield group[0][0], [as_json([cells[n] for _, cells in group]) for n in range(len(table.columns))]

    return replace(table, rows=rows, header=None, objects=None, batches=None)


def read_texts(tables: list[Table], options: Reading, scratch: Path) -> ParsedDataset:
    first = tables[0]
    found = asked_columns(first, options)[0] or columns_called(first, layouts.TEXT_NAMES + TOKEN_NAMES)
    column = layouts.token_column(first, options)
    if column is None:
        column = (found or choose_columns(first, options, needs_label=False).texts)[0]
    tables = [_as_lists(table, options) for table in tables]
    has_tokens = holds_lists(tables[0], column)

    def read(row: int, cells: list[str]) -> list[str]:
        return [" ".join(_words(items_in(cells[column]))) if has_tokens else cells[column]]

    reader = RowReader([column], read, verbatim=True)
    return read_unlabelled(tables, options, lambda *_: reader, _schema(has_tokens), LABEL, scratch)
