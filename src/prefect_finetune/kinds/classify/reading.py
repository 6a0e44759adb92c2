"""From a dataset's files to its rows: texts and labels, on disk, counting every row that was left out."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from prefect_finetune.data.columns import ChosenColumns, choose_columns, follow_columns
from prefect_finetune.data.examples import as_list, holds_lists, holds_prose, require_no_lists, sample_of
from prefect_finetune.data.names import are_ids, are_tags, is_number, names_an_identifier
from prefect_finetune.data.reader.table import OR_TRANSFORM, Table, file_error
from prefect_finetune.data.studio import with_answers
from prefect_finetune.data.summary import ParsedDataset, RowLog, Summary, Tally
from prefect_finetune.data.tables import read_rows, stored_schema, write_rows
from prefect_finetune.data.unlabelled import RowReader, read_unlabelled
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import quoted
from prefect_finetune.kinds.classify.chats import as_labelled
from prefect_finetune.kinds.classify.labels import (
    Label,
    Scheme,
    Seen,
    infer_scheme,
    marks_no_label,
    official_scheme,
    tidy,
    with_class_names,
)
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import DatasetSchema

OWN_TASK = "text"
"""The task of a user's own data."""
_YES = ("1", "true", "yes", "x")
_NO = ("0", "false", "no", "")
_ROWS_TO_RECUR = 20
"""Among this many rows, some class should occur twice."""
_RAW = pa.schema(
    {"first": pa.large_string(), "second": pa.large_string(), "label": pa.large_string()}
    | {"file": pa.int32(), "row": pa.int64(), "stray": pa.bool_(), "idx": pa.int64()}
)


def label_type(schema: DatasetSchema) -> Any:
    if schema.multi_label:
        return pa.list_(pa.int64())
    return pa.int64() if schema.labels else pa.float64()


def _class_names(table: Table, choice: ChosenColumns) -> list[str] | None:
    names = table.class_names.get(table.columns[choice.labels[0]]) if len(choice.labels) == 1 else None
    return names if names and not all(map(str.isdigit, names)) else None  # "0" and "1" say nothing


def holds_labels(table: Table, options: Reading) -> bool:
    """Whether the table has texts, and beside them values that are no prose, no ids and no tags of tokens."""
    table = with_answers(table)
    choice = choose_columns(table, options)
    for column in choice.texts:
        if names_an_identifier(table.columns[column]) and are_ids(sample_of(table, column)):
            problem = f"column {quoted(table.columns[column])} holds ids, not texts. If it is BEIR's, give its folder."
            raise file_error(table.name, f"{problem} {OR_TRANSFORM}")
    column = choice.labels[0]
    cells = sample_of(table, column)
    are_numbers = 2 * sum(is_number("".join(cell.split())) for cell in cells) >= len(cells)
    if are_numbers or holds_lists(table, column) or table.columns[column] in table.class_names:
        return True
    if are_tags(cells) and not any(" " in text for text in sample_of(table, choice.texts[0])):
        return False
    parts = [part.strip() for cell in cells for part in re.split("[|;,]", cell)]
    recur = len(set(cells)) <= 0.9 * len(cells) or 2 * len(set(parts)) <= len(cells)
    are_ids_of_rows = len(set(parts)) == len(parts) >= _ROWS_TO_RECUR
    return recur or not (are_ids_of_rows or holds_prose(table, column))


def _holds_marks(table: Table, columns: list[int]) -> bool:
    """Whether each of several columns stands for a label, and does not hold the name of one."""
    cells = [tidy(cell).casefold() for column in columns for cell in sample_of(table, column)]
    return 2 * sum(cell in _YES + _NO for cell in cells) >= len(cells)


@dataclass
class _Reader:
    splits: dict[str, list[Table]]
    options: Reading
    task: DatasetSchema | None
    scratch: Path
    log: RowLog
    class_names: list[str] | None = None
    tables: list[Table] = field(default_factory=list)
    no_label: set[str] = field(default_factory=set)
    """Cells that stand for no label."""
    labelled: set[str] = field(default_factory=set)
    """The splits that have labels."""
    counts: Counter[int] = field(default_factory=Counter)

    def choose(self, first: Table) -> ChosenColumns:
        options = self.options
        if self.task and not options.text_columns and set(self.task.text_columns) <= set(first.columns):
            options = options.model_copy(update={"text_columns": self.task.text_columns})
        choice = choose_columns(
            first, options, needs_label=not self.task or "train" in self.splits or "validation" in self.splits
        )
        if self.task and len(choice.texts) != len(self.task.text_columns):
            wanted = " and ".join(self.task.text_columns)
            raise file_error(
                first.name, f"{self.task.task} needs {wanted}, and it has {', '.join(first.columns)}. Check task."
            )
        return choice

    def _label_cell(self, table: Table, choice: ChosenColumns, cells: list[str], row: int, are_marks: bool) -> str:
        if len(choice.labels) < 2:
            return cells[choice.labels[0]] if choice.labels else ""
        if not are_marks:
            return json.dumps([cells[index] for index in choice.labels if cells[index].strip()])
        marks = {table.columns[index]: tidy(cells[index]).casefold() for index in choice.labels}
        for name, mark in marks.items():
            if mark not in _YES + _NO:
                raise file_error(
                    table.name, f"{quoted(name)} holds {quoted(mark)}. With several label columns, use 0 and 1.", row
                )
        return json.dumps([name for name, mark in marks.items() if mark in _YES])

    def raw_rows(self, table: Table, choice: ChosenColumns, seen: Seen, strays: Seen) -> Iterator[tuple[Any, ...]]:
        self.tables.append(table)
        width = len(table.columns)
        number = len(self.tables) - 1
        index = table.columns.index("idx") if self.task and "idx" in table.columns else None
        # Each file's own names come first: two sources may number the same classes differently.
        names = _class_names(table, choice) or self.class_names
        are_marks = len(choice.labels) > 1 and _holds_marks(table, choice.labels)
        used = [*choice.texts, *choice.labels, *([] if index is None else [index])]
        for row, cells in self.log.rows(table, used):
            stray = len(cells) > width
            texts = [cells[i] if self.task else cells[i].strip() for i in choice.texts]
            try:
                label = self._label_cell(table, choice, cells, row, are_marks)
            except InputError as error:
                self.log.irregular(table, row, error)
                continue
            label = with_class_names(label, names) if names else label
            if not any(texts):
                if self.task:
                    raise file_error(table.name, "it has no text. Fill it in or remove the row.", row)
                self.log.skipped.add("has no text", table.name, row)
                continue
            if label.strip():
                (strays if stray else seen).add(label, table.name, row)
            own = int(cells[index]) if index is not None and cells[index].isdecimal() else None
            yield texts[0], texts[-1] if len(texts) > 1 else None, label, number, row, stray, own

    def _parse(self, scheme: Scheme, split: str, cell: str, file: str, row: int, stray: bool) -> tuple[bool, Label]:
        """Whether the row stays, and its label. Only training needs one; other rows still get a prediction."""
        absent = not cell.strip() or cell in self.no_label or (bool(self.task) and tidy(cell) == "-1")
        label = None if absent else scheme.parse(cell.strip())
        if label is not None:
            return True, label
        if self.task and not absent:
            choices = ", ".join(f"{i} or {name}" for i, name in enumerate(self.task.labels or ())) or "a number"
            raise file_error(file, f"it has the label {quoted(cell)}. {self.task.task} takes {choices}.", row)
        if self.task and split == "train":
            raise file_error(file, 'it has no label. Give it a value in the "label" column, or remove it.', row)
        if stray and not absent:
            self.log.skipped.add("has stray cells and a label that no other row has", file, row)
        elif split == "train":
            why = "has no label" if absent or scheme.names else "has a label that is not a number"
            self.log.skipped.add(why, file, row)
        else:
            if split in self.labelled:
                self.log.noted.add("had no label, and will get a prediction but count in no score", file, row)
            return True, None
        return False, None

    def final_rows(self, split: str, scheme: Scheme, pair: bool) -> Iterator[tuple[Any, ...]]:
        for first, second, cell, file, row, stray, own in read_rows(self.scratch / f"{split}.raw"):
            stays, label = self._parse(scheme, split, cell, self.tables[file].name, row, stray)
            if stays:
                if scheme.names and label is not None:
                    for each in label if isinstance(label, list) else [int(label)]:
                        self.counts[each] += 1
                place = self.log.keep(split, self.tables[file], row)
                yield *((first, second) if pair else (first,)), label, place if own is None else own


def _holds_tagged_tokens(file: Path) -> bool:
    """Whether each text is a list of words, or words between spaces, with a tag for each."""
    rows = [(text, as_list(label) or []) for text, label in islice(read_rows(file, ["first", "label"]), 200)]
    lines_up = sum(len(as_list(text) or text.split()) == len(tags) for text, tags in rows) >= 0.9 * len(rows)
    repeats = any(len(set(map(str, tags))) < len(tags) for _, tags in rows) or bool(as_list(rows[0][0]))
    return lines_up and repeats


def read_labelled(
    splits: dict[str, list[Table]], options: Reading, scratch: Path, task: DatasetSchema | None = None
) -> ParsedDataset:
    """`task` is a GLUE task: its rows are taken as they are, so a bad one is an error instead of being skipped."""
    splits = {split: [as_labelled(with_answers(each), options) for each in tables] for split, tables in splits.items()}
    work = _Reader(splits, options, task, scratch, RowLog(options))
    first = next(iter(splits.values()))[0]
    choice = work.choose(first)
    work.class_names = _class_names(first, choice)
    column = ",".join(first.columns[index] for index in choice.labels)
    seen, strays = Seen(column), Seen(column)
    for split, tables in splits.items():
        needs_label = not split.startswith("test")
        choices = [choice if table is first else follow_columns(table, first, choice, needs_label) for table in tables]
        # A test set whose labels are all -1 has them hidden.
        own = Seen(column) if not needs_label and seen.counts else seen
        rows = (row for pair in zip(tables, choices, strict=True) for row in work.raw_rows(*pair, own, strays))
        write_rows(scratch / f"{split}.raw", _RAW, rows)
        if own is not seen and set(map(tidy, own.counts)) <= {"-1"}:
            raw = read_rows((scratch / f"{split}.raw").rename(scratch / "hidden"))
            write_rows(scratch / f"{split}.raw", _RAW, ((*row[:2], "", *row[3:]) for row in raw))
        elif needs_label or own.counts:
            work.labelled.add(split)
            if own is not seen:
                seen.counts.update(own.counts)
                seen.places = own.places | seen.places

    work.no_label = marks_no_label(seen)
    for mark in work.no_label:
        del seen.counts[mark]
    only_strays = not seen.counts
    seen = strays if only_strays else seen
    if task:
        scheme = official_scheme(task.labels)
    elif not seen.counts:
        raise file_error(first.name, "no row has both a text and a label. Check text_columns and label_column.")
    else:
        pairs = (pair for split in splits for pair in read_rows(scratch / f"{split}.raw", ["label", "stray"]))
        cells = (cell.strip() for cell, stray in pairs if (only_strays or not stray) and cell not in work.no_label)
        scheme = infer_scheme(seen, options, cells, work.class_names)
    pair = len(choice.texts) > 1
    schema = task or DatasetSchema(
        task=OWN_TASK,
        text_columns=["text", "text_pair"][: 1 + pair],
        labels=scheme.names,
        multi_label=scheme.multi_label,
        metrics=[],  # they depend on the classes' sizes, and are chosen when the rows are written
    )
    files = {split: scratch / f"{split}.rows" for split in splits}
    for split, file in files.items():
        write_rows(file, stored_schema(schema.text_columns, label_type(schema)), work.final_rows(split, scheme, pair))
        if not work.log.sizes[split]:
            raise file_error(
                splits[split][0].name, "none of its rows has a text and a usable label. Check the columns."
            )
    if task:
        work.log.require_none_irregular()
    empty = work.log.skipped.counts.get("has no text", 0)
    if empty > work.log.sizes.total():
        raise InputError(f"text_columns: {empty:,} rows, most of them, have no text there. Positions count from 1.")

    decided = Summary(
        kind=scheme.variant,
        text_columns=[first.columns[index] for index in choice.texts],
        label_column=column,
        labels={name: work.counts[index] for index, name in enumerate(scheme.names or ())},
    )
    summary = work.log.summary(decided, choice.warnings + scheme.warnings)
    if scheme.multi_label and _holds_tagged_tokens(scratch / f"{next(iter(splits))}.raw"):
        raise file_error(first.name, "it has a tag for each token. Use finetune/tokens, or set kind=tokens.")
    require_no_lists(first, choice.texts)
    return ParsedDataset(schema, label_type(schema), files, summary, work.log)


def read_texts(tables: list[Table], options: Reading, scratch: Path) -> ParsedDataset:
    def reader(table: Table, noted: Tally) -> RowReader:
        chosen = choose_columns(table, options, needs_label=False).texts
        return RowReader(chosen, lambda row, cells: [cells[index].strip() for index in chosen])

    names = ["text", "text_pair"][: len(reader(tables[0], Tally()).columns)]
    schema = DatasetSchema(task=OWN_TASK, text_columns=names, labels=None, metrics=[])
    return read_unlabelled(tables, options, reader, schema, label_type(schema), scratch)
