"""A dataset from a teacher's labels and people's. The teacher's are trained on, and people's are scored on."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_finetune.data import names
from prefect_finetune.data.choices import Choices
from prefect_finetune.data.families import families
from prefect_finetune.data.splits import HoldOut
from prefect_finetune.data.summary import ParsedDataset, Summary
from prefect_finetune.data.tables import read_columns, stored_schema, write_rows
from prefect_finetune.data.writing import write_dataset
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.kinds import kind_of
from prefect_finetune.spec.labelling import Labelling, labelling_path
from prefect_finetune.spec.manifests import DatasetDetails
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.references import DatasetSchema, Figures, free_names
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.replies import Reply

Row = tuple[str, ...]
_KIND = "text"
_HOLD_OUT = HoldOut(fraction=0.1, seed=0)


def column_of_labels(table: Any, text_columns: list[str], asked: str | None) -> str | None:
    """Return the column in which people have labelled some rows, if there is one."""
    if asked:
        found = [name for name in table.column_names if names.plain(name) == names.plain(asked)]
        return asked if not found or _has_values(table[found[0]]) else None
    filled = [name for name in table.column_names if name not in text_columns and _has_values(table[name])]
    sure = [name for name in filled if names.plain(name) in names.SURE_LABEL]
    likely = [name for name in filled if names.plain(name) in names.LIKELY_LABEL - names.SCORES]
    found = sure or likely or [name for name in filled if names.plain(name).endswith(names.LABEL_ENDINGS)]
    if found[1:]:
        raise InputError(f"label_column: {listed(found)} could each hold people's labels. Set it to one.")
    return found[0] if found else None


def _has_values(column: Any) -> bool:
    return any(each is not None and str(each).strip() for each in column.to_pylist())


def labels_in(store: Store, dataset: Artifact) -> dict[Row, str]:
    info = dataset.as_dataset.info
    if not info.labels or info.multi_label:
        raise InputError("label_column: people's labels must be one class for each row. Check it.")
    found: dict[Row, str] = {}
    for split in info.splits:
        *texts, labels = read_columns(store, dataset, f"{split}.parquet", [*info.text_columns, "label"])
        found |= {row: info.labels[label] for row, label in zip(zip(*texts, strict=True), labels, strict=True)}
    return found


def in_these_spellings(by_people: dict[Row, str], choices: Choices) -> dict[Row, str]:
    spellings = {label: choices.spelled_as(label) for label in set(by_people.values())}
    if unknown := sorted(label for label, spelling in spellings.items() if not spelling):
        raise InputError(f"labels: people have also used {listed(unknown)}. Add those, or leave labels out.")
    return {row: str(spellings[label]) for row, label in by_people.items()}


@dataclass(frozen=True)
class Labelled:
    teacher: str
    choices: Choices
    rows: list[Row]
    """Of the data, the empty ones too."""
    by_people: dict[Row, str]
    replies: dict[Row, Reply | None]
    asked: int

    def by_teacher(self, row: Row) -> str | None:
        reply = self.replies.get(row)
        return self.choices.named_in(reply.text) if reply else None

    @property
    def unlabelled(self) -> list[Row]:
        return [row for row in self.rows if any(row) and row not in self.by_people]

    def with_labels(self, table: Any, label_column: str | None) -> Any:
        """Return the data's own table with a label for each row, and who gave it."""
        given = [self.by_people.get(row) or self.by_teacher(row) for row in self.rows]
        authors = ["a person" if row in self.by_people else f"model: {self.teacher}" for row in self.rows]
        name = label_column or "label"
        table = table.drop_columns([name] if name in table.column_names else [])
        table = table.append_column(name, pa.array(given, pa.string()))
        (title,) = free_names([names.LABELLED_BY], table.column_names)
        return table.append_column(title, pa.array(authors, mask=np.array([not each for each in given])))


def _training_rows(labelled: Labelled) -> list[tuple[Row, str]]:
    """A near copy of a row that a person has labelled is left out, so that every such row can be scored."""
    kind = kind_of(_KIND)
    answered = [(row, labelled.by_teacher(row)) for row in labelled.unlabelled]
    rows = [(row, label) for row, label in answered if label]
    if 2 * len(rows) < len(answered):
        reply = next(labelled.replies[row] for row, label in answered if not label)
        raise InputError(
            f"teacher: for {len(answered) - len(rows):,} of {len(answered):,} rows it gave none of the labels, but "
            f"replies such as {quoted(reply.text if reply else '', 80)}. Choose another teacher, or other labels."
        )
    family = families(kind.content(list(row), None) for row in [*(row for row, _ in rows), *labelled.by_people])
    rows = list(compress(rows, ~np.isin(family[: len(rows)], family[len(rows) :])))
    if not rows:
        raise InputError("data: each row without a label is a near copy of one that has one. Train on it as it is.")
    return rows


def _publish(store: Store, labelled: Labelled, train: list[tuple[Row, str]], source: str) -> Artifact:
    kind = kind_of(_KIND)
    splits = {"train": train} | ({"validation": list(labelled.by_people.items())} if labelled.by_people else {})
    labels = sorted({label for rows in splits.values() for _, label in rows})
    numbers = {label: number for number, label in enumerate(labels)}
    columns = ["text", "text_pair"][: len(train[0][0])]
    schema = DatasetSchema(task=kind.task, text_columns=columns, labels=labels, metrics=[])
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as output:
        files = {split: Path(scratch, split) for split in splits}
        for split, rows in splits.items():
            stored = ((*row, numbers[label], place) for place, (row, label) in enumerate(rows))
            write_rows(files[split], stored_schema(columns, kind.label_type(schema)), stored)
        parsed = ParsedDataset(schema, kind.label_type(schema), files, Summary())
        hold_out = None if labelled.by_people else _HOLD_OUT
        info, audit = write_dataset(parsed, hold_out, kind, Sampling(), Path(output), trained=[])
        details = DatasetDetails(info=info, source=f"{source}, model-labelled by {labelled.teacher}", audit=audit)
        return store.publish("dataset", files_in(Path(output)), details)


def _teacher_scores(labelled: Labelled, dataset: Artifact) -> Figures:
    if not labelled.by_people:
        return {}
    info = dataset.as_dataset.info
    texts = zip(info.text_columns, zip(*labelled.by_people, strict=True), strict=True)
    columns: dict[str, Any] = {name: list(column) for name, column in texts}
    columns["idx"] = list(range(len(labelled.by_people)))
    columns["label"] = list(labelled.by_people.values())
    columns["prediction"] = [list(filter(None, [labelled.by_teacher(row)])) for row in labelled.by_people]
    figures, _ = kind_of(_KIND).score_predictions(info, pa.table(columns))
    return figures


def publish_labelled(store: Store, labelled: Labelled, source: str) -> tuple[Artifact, Labelling]:
    train = _training_rows(labelled)
    dataset = _publish(store, labelled, train, source)
    given = Counter(map(labelled.by_teacher, labelled.unlabelled))
    replies = list(filter(None, labelled.replies.values()))
    costs = [reply.dollars for reply in replies if reply.dollars is not None]
    labelling = Labelling(
        teacher=labelled.teacher,
        rows=sum(map(any, labelled.rows)),
        model_labelled=given.total() - given[None],
        labelled_by_people=len(labelled.by_people),
        unusable=given[None],
        asked=labelled.asked,
        labels={name: given[name] for name in labelled.choices.names},
        teacher_scores=_teacher_scores(labelled, dataset),
        seconds_per_row=fmean(reply.seconds for reply in replies),
        dollars_per_row=fmean(costs) if costs else None,
        guesses=[labelled.by_teacher(row) for row in labelled.by_people],
    )
    store.write_record(labelling_path(dataset.id), labelling.model_dump())
    return dataset, labelling
