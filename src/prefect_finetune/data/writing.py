"""From the rows that were read to a dataset: which go to which split, and which are left out."""

import shutil
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.data.audit import audit, fingerprints
from prefect_finetune.data.families import Content, Prints, families
from prefect_finetune.data.splits import HoldOut, Mask, groups_of, held_out
from prefect_finetune.data.summary import ParsedDataset, RowLog
from prefect_finetune.data.tables import families_file, in_split_order, read_rows, stored_schema, write_rows
from prefect_finetune.errors import InputError
from prefect_finetune.spec.groups import Groups
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.records import Audit
from prefect_finetune.spec.references import DATASET_FILE, DatasetInfo, DatasetSchema, Split, free_names

# Not the recipe's seed: runs that differ in seed must share their rows, or their scores cannot be compared.
_SAMPLE_SEED = 0


class RowKind(Protocol):
    """What a kind of training knows of its stored rows."""

    def content(self, texts: list[str], label: Any) -> Content: ...

    def classes_of(self, schema: DatasetSchema, label: Any) -> list[int]: ...

    def is_benchmark(self, schema: DatasetSchema) -> bool: ...

    def with_metrics(self, info: DatasetInfo, audit: Audit) -> DatasetInfo: ...


class _Part(NamedTuple):
    """A split, as some rows of one that was read."""

    source: str
    keep: Mask


class _Arrangement(NamedTuple):
    parts: dict[str, _Part]
    left_out: dict[str, int]
    groups: Groups | None
    """Of the training rows, if more belong together than repeat each other."""
    families: dict[str, Prints]
    """By the split that was read, if its scores should allow for them."""


def contents(file: Path, kind: RowKind) -> Iterator[Content]:
    return (kind.content(texts, label) for *texts, label, _ in read_rows(file))


def _families(rows: ParsedDataset, kind: RowKind, others: Iterable[Content] = ()) -> tuple[dict[str, Prints], Prints]:
    """Return those of each split's rows, and those of the others."""
    found = families(chain(*(contents(file, kind) for file in rows.files.values()), others))
    ends = np.cumsum([pq.read_metadata(file).num_rows for file in rows.files.values()])
    *own, rest = np.split(found, ends)
    return dict(zip(rows.files, own, strict=True)), rest


def _has_label(file: Path) -> Mask:
    return np.fromiter((label is not None for (label,) in read_rows(file, ["label"])), dtype=bool)


def _hold_out(rows: ParsedDataset, kind: RowKind, groups: Groups, plan: HoldOut) -> dict[str, _Part]:
    labels = read_rows(rows.files["train"], ["label"])
    classes = [kind.classes_of(rows.schema, label) if rows.schema.labels else [] for (label,) in labels]
    held = held_out(groups, classes, plan)
    return {"train": _Part("train", ~held), "validation": _Part("train", held)}


def _leave_out(
    rows: ParsedDataset, parts: dict[str, _Part], known: dict[str, Mask]
) -> tuple[dict[str, _Part], dict[str, int]]:
    """Return the splits without the scored rows that are `known`, and how many each has lost."""
    kept = {}
    lost = {}
    for name, (source, keep) in parts.items():
        if name == "train":
            kept[name] = parts[name]
            continue
        scored = keep & _has_label(rows.files[source])
        dropped = scored & known[source]
        if dropped.any():
            lost[name] = int(dropped.sum())
        if name.startswith("validation") and lost.get(name) == scored.sum():
            raise InputError(
                f"data: each of the {lost[name]:,} rows of {name} is a training row of the model, or a near copy of "
                "one, so none can be scored. Give other rows, as validation_data if you are training."
            )
        if (keep & ~dropped).any():
            kept[name] = _Part(source, keep & ~dropped)
    return kept, lost


def _sample(keep: Mask, limit: int | None) -> Mask:
    rows = np.flatnonzero(keep)
    if limit is not None and limit < len(rows):
        keep = np.zeros_like(keep)
        keep[rows[np.random.RandomState(_SAMPLE_SEED).permutation(len(rows))[:limit]]] = True
    return keep


def _write_other_columns(log: RowLog, split: str, keep: Mask, file: Path) -> None:
    names = {table: free_names(table.columns, []) for table in log.kept[split]}
    columns = dict.fromkeys((names[table][i] for table in names for i in log.others[table]), pa.large_string())
    if columns:
        kept = compress(log.kept_rows(split), keep)
        rows = (dict(zip(names[table], cells, strict=False)) for table, _, cells in kept)
        write_rows(file, pa.schema(columns), (tuple(map(row.get, columns)) for row in rows))


def _write_lines(log: RowLog, split: str, keep: Mask, file: Path) -> None:
    places = (table.place_of(row) for table, rows in log.kept[split].items() for row in rows)
    write_rows(file, pa.schema({"file": pa.string(), "line": pa.int64()}), compress(places, keep))


def _write_families(family: Prints, file: Path) -> None:
    if len(np.unique(family)) < len(family):
        pq.write_table(pa.table({"family": family}), file)


def _write_split(rows: ParsedDataset, name: str, part: _Part, folder: Path, notes: Path | None) -> Split:
    path = folder / f"{name}.parquet"
    schema = stored_schema(rows.schema.text_columns, rows.label_type)
    write_rows(path, schema, compress(read_rows(rows.files[part.source]), part.keep))
    if notes and rows.log:
        _write_lines(rows.log, part.source, part.keep, notes / f"lines-{path.name}")
        if name != "train":
            _write_other_columns(rows.log, part.source, part.keep, notes / f"columns-{path.name}")
    return Split(rows=int(part.keep.sum()), labelled=int(_has_label(path).sum()))


def _arrange(
    rows: ParsedDataset, hold_out: HoldOut | None, kind: RowKind, trained: Iterable[Content] | None
) -> _Arrangement:
    parts = {name: _Part(name, np.ones(pq.read_metadata(file).num_rows, bool)) for name, file in rows.files.items()}
    leaves_out = trained is not None and not kind.is_benchmark(rows.schema)
    if not (hold_out or leaves_out):
        return _Arrangement(parts, {}, rows.groups, {})

    family, _ = _families(rows, kind)
    groups = rows.groups
    known = {name: np.zeros(len(each), bool) for name, each in family.items()}
    if hold_out:
        groups = groups_of(rows, family["train"], hold_out)
        parts |= _hold_out(rows, kind, groups, hold_out)
    elif "train" in parts and not groups:
        different = set(fingerprints(rows.files["train"], rows.schema.text_columns))
        groups = Groups(family["train"]) if len(set(family["train"])) < len(different) else None
    if trained is None or not leaves_out:
        return _Arrangement(parts, {}, groups, {})

    if "train" in parts:
        known = {name: np.isin(each, family["train"][parts["train"].keep]) for name, each in family.items()}
    earlier = iter(trained)
    if first := next(earlier, None):  # found apart, so that the model has no say in which rows are trained on
        wider, learned = _families(rows, kind, chain([first], earlier))
        known = {name: known[name] | np.isin(each, learned) for name, each in wider.items()}
    return _Arrangement(*_leave_out(rows, parts, known), groups, family)


def write_dataset(
    rows: ParsedDataset,
    hold_out: HoldOut | None,
    kind: RowKind,
    sampling: Sampling,
    folder: Path,
    notes: Path | None = None,
    trained: Iterable[Content] | None = None,
) -> tuple[DatasetInfo, Audit]:
    """Unless `trained` is None, no scored row is of one family with those rows, or with a row of the train split.

    The rows' lines and other columns go into `notes`, since they are no part of the dataset's id.
    """
    parts, left_out, groups, family = _arrange(rows, hold_out, kind, trained)
    splits = {}
    for name in in_split_order(parts):
        keep = _sample(parts[name].keep, sampling.max_train_rows if name == "train" else sampling.max_eval_rows)
        splits[name] = _write_split(rows, name, _Part(parts[name].source, keep), folder, notes)
        if name == "train" and groups:
            groups.only(keep).write(folder)
        elif name != "train" and family:
            _write_families(family[parts[name].source][keep], folder / families_file(name))
    for file in rows.extras:
        shutil.copyfile(file, folder / file.name)
    info = DatasetInfo(**rows.schema.model_dump(), splits=splits)
    counts = audit(folder, info, kind.classes_of).model_copy(update={"left_out": left_out})
    info = kind.with_metrics(info, counts)
    (folder / DATASET_FILE).write_text(info.model_dump_json(indent=1), encoding="utf-8")
    return info, counts
