"""A dataset pinned to its content, and the kind that reads it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefect_finetune.data.locations import locate
from prefect_finetune.data.models import on_this_machine
from prefect_finetune.data.names import plain
from prefect_finetune.data.pinning import Access, Files, Located
from prefect_finetune.data.reader import open_table
from prefect_finetune.data.reader.files import File
from prefect_finetune.data.reader.table import OR_TRANSFORM, Table, file_error
from prefect_finetune.data.splits import HoldOut
from prefect_finetune.data.summary import ParsedDataset, RowLog, Summary
from prefect_finetune.data.tables import in_split_order
from prefect_finetune.data.transform import Transform, transformed
from prefect_finetune.errors import InputError, redacted
from prefect_finetune.formatting import listed
from prefect_finetune.keys import digest, file_digest
from prefect_finetune.kinds import all_kinds, data_kinds, kind_of
from prefect_finetune.kinds.base import Kind
from prefect_finetune.scores.functions import load_function
from prefect_finetune.spec.groups import Groups
from prefect_finetune.spec.reading import USUAL_GLUE_TASK, DataSource, Reading
from prefect_finetune.spec.references import DatasetSchema, ModelSource
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import read_json
from prefect_finetune.store.index import resolve, suggesting_at

_DEMO_TASK = "tickets"
_DEMO_FOLDER = Path(__file__).with_name("data")
_OWN_TASK = "text"
"""In the key of any data whose task is not named, since its kind is known only once it has been read."""
_DEFAULT_FRACTION = 0.1
_PLACES = {"data", "data_revision", "query", "validation_data", "task"}
_HOLDING_OUT = {"validation_fraction", "split_seed", "split_by", "group_column", "time_column"}


@dataclass(frozen=True)
class PinnedData:
    description: str
    task: str
    content: str
    """Changes whenever the rows could: a commit, a digest of files, or an artifact's id."""
    read: Callable[[Path], tuple[ParsedDataset, HoldOut | None]]
    """Given an empty folder to work in."""
    options: dict[str, Any] = field(default_factory=dict)
    stored: Artifact | None = None


def _kind_in(table: Table, options: Reading) -> Kind:
    if options.kind or options.label_separator or options.decimal:
        return kind_of(options.kind or _OWN_TASK)
    for kind in all_kinds():
        if kind.parts.reading and options.part(kind.parts.reading).model_dump(exclude_none=True):
            return kind
    for kind in all_kinds():
        if kind.reader.recognises(table, options):
            return kind
    problem = f"its columns ({listed(table.columns, 30)}) hold no labels, and show no other kind of training."
    remedy = f"Set kind to one of {', '.join(data_kinds())}, with text_columns and label_column."
    raise file_error(table.name, f"{problem} {remedy} {OR_TRANSFORM}")


def _transform(source: DataSource, access: Access) -> tuple[Transform | None, dict[str, Any]]:
    """Return the user's function, and the options for the key, which has the function's source and not its path."""
    options = source.model_dump(exclude=_PLACES, exclude_none=True)
    if not source.transform:
        return None, options
    function, version = load_function(source.transform, access.base_folder, "transform")
    return function, options | {"transform": [source.transform.rpartition(":")[2], version]}


def _tables(
    files: Files, options: Reading, scratch: Path, transform: Transform | None = None
) -> dict[str, list[Table]]:
    splits = {}
    for split in in_split_order(files.splits):
        if not re.fullmatch(r"[\w.]+", split):
            raise InputError(f'data: the split "{split}" is oddly named. Rename it.')
        splits[split] = [open_table(file, options, scratch) for file in files.splits[split]]
        for table, file in zip(splits[split], files.splits[split], strict=True):
            table.class_names |= file.class_names
        if transform:
            splits[split] = [transformed(table, transform, scratch) for table in splits[split]]
    next(iter(splits.values()))[0].warnings += files.notes
    return splits


def _validation_files(extra: Located, scratch: Path) -> list[File]:
    splits = extra.fetch(scratch).splits
    if "validation" not in splits and len(splits) > 1:
        raise InputError(f"validation_data: it has the splits {listed(list(splits))}. Give the one file to score on.")
    return splits.get("validation") or next(iter(splits.values()))


def _require_unchanged(*places: Located | None) -> None:
    if not all(located.unchanged() for located in places if located):
        raise InputError("data: it changed while it was being read. Run again once it is written.")


def _hold_out(source: DataSource) -> HoldOut:
    if source.time_column and (source.split_by or source.split_seed is not None):
        raise InputError("time_column: the newest rows are held out, so leave split_by and split_seed out.")
    if source.group_column and source.split_by == "order":
        raise InputError("split_by: groups are split by content. Leave it out.")
    fraction = source.validation_fraction or _DEFAULT_FRACTION
    seed = source.split_seed or 0
    return HoldOut(fraction, seed, source.split_by == "order", source.group_column, source.time_column)


def pin_data(
    source: DataSource, access: Access, store: Store | None = None, for_training: bool = True, holds_out: bool = True
) -> PinnedData:
    """Without `for_training`, nothing is held out and a lone file is all there is to score."""
    if store and source.data.startswith("@"):
        return _stored(source, store)
    transform, options = _transform(source, access)
    task = kind_of(source.kind or _OWN_TASK).named_task(source, access.base_folder)
    with suggesting_at(store, "data", source.data, "dataset"):
        main = locate("data", source, access, task)
    extra = (
        locate("validation_data", DataSource(data=source.validation_data), access) if source.validation_data else None
    )

    def read(scratch: Path) -> tuple[ParsedDataset, HoldOut | None]:
        files = main.fetch(scratch)
        splits = dict(files.splits)
        if extra:
            (scratch / "extra").mkdir()
            splits = {name: group for name, group in splits.items() if not name.startswith("validation")}
            splits["validation"] = _validation_files(extra, scratch / "extra")
        elif not for_training and list(splits) == ["train"]:
            splits = {"validation": splits["train"]}
        has_validation = any(name.startswith("validation") for name in splits)
        splits_itself = for_training and holds_out and "train" in splits and not has_validation
        idle = _HOLDING_OUT & options.keys()
        if idle and not splits_itself:
            raise InputError(
                f"{min(idle)}: no rows are held out, since there are already rows to score on. Leave it out."
            )
        tables = _tables(Files(splits, files.notes), source.part(Reading), scratch, transform)
        kind = kind_of(task) if task else _kind_in(next(iter(tables.values()))[0], source.part(Reading))
        rows = kind.read(tables, source.part(Reading), task, scratch)
        _require_unchanged(main, extra)
        return rows, _hold_out(source) if splits_itself else None

    keyed = options | {
        "validation_data": extra.content if extra else None,
        "scoring_only": None if for_training or task else True,
        "training_only": None if holds_out else True,
    }
    description = (f"{task} in " if task else "") + main.description + (f" and {extra.description}" if extra else "")
    return PinnedData(redacted(description), task or _OWN_TASK, main.content, read, keyed)


def _stored_files(artifact: Artifact, store: Store) -> Located:

    def fetch(scratch: Path) -> Files:
        store.fetch(artifact, scratch / "stored")
        names = {"label": artifact.as_dataset.info.labels} if artifact.as_dataset.info.labels else {}
        files = {split: scratch / "stored" / f"{split}.parquet" for split in artifact.as_dataset.info.splits}
        return Files({split: [File(path, f"@{artifact.id}", class_names=names)] for split, path in files.items()})

    return Located(f"the stored dataset {artifact.id}", artifact.id, fetch)


def _with_trained_columns(options: Reading, table: Table, trained: list[str] | None) -> Reading:
    present = {plain(name): name for name in table.columns if table.has_header}
    if options.text_columns or not trained or not all(plain(name) in present for name in trained):
        return options
    for _ in RowLog(options).rows(table, (), every=True):
        pass  # it refuses stray cells, which only columns that the user has named may excuse
    return options.model_copy(update={"text_columns": [present[plain(name)] for name in trained]})


def pin_unlabelled(
    source: DataSource, access: Access, store: Store, kind: Kind, trained_columns: list[str] | None = None
) -> PinnedData:
    """Rows to predict. Of several splits, they are the test split, or else the validation split.

    If they have the columns that the model was trained on, those are read.
    """
    transform, options = _transform(source, access)
    if source.data.startswith("@"):
        main = _stored_files(resolve(store, source.data, "dataset"), store)
    else:
        with suggesting_at(store, "data", source.data, "dataset"):
            main = locate("data", source, access, keep_order=True)

    def read(scratch: Path) -> tuple[ParsedDataset, None]:
        files = main.fetch(scratch)
        split = "test" if "test" in files.splits else in_split_order(files.splits)[:2][-1]
        notes = list(files.notes)
        if len(files.splits) > 1:
            notes.append(f"Of the splits {listed(list(files.splits))}, only {split} is read.")
        tables = _tables(Files({split: files.splits[split]}, notes), source.part(Reading), scratch, transform)
        reading = _with_trained_columns(source.part(Reading), tables[split][0], trained_columns)
        rows = kind.reader.read_inputs(tables[split], reading, scratch)
        _require_unchanged(main)
        return rows, None

    options |= {"unlabelled": True, "trained_columns": trained_columns}
    return PinnedData(redacted(main.description), kind.task, main.content, read, options)


def demo_data() -> PinnedData:
    paths = {split: _DEMO_FOLDER / f"tickets_{split}.jsonl" for split in ("train", "validation")}
    files = Files({split: [File(path, path.name)] for split, path in paths.items()})
    return PinnedData(
        "the bundled sample of model-written, model-labelled support tickets",
        _DEMO_TASK,
        digest({split: file_digest(path) for split, path in paths.items()}),
        lambda scratch: (
            kind_of(_DEMO_TASK).read(_tables(files, Reading(), scratch), Reading(), _DEMO_TASK, scratch),
            None,
        ),
    )


def _stored(source: DataSource, store: Store) -> PinnedData:
    asked = kind_of(source.kind) if source.kind else None
    allowed = {"data", "task"}
    if asked and not asked.parts.variants:  # a variant would ask for the labels to be read anew
        allowed.add("kind")
    if idle := source.model_dump(exclude=allowed, exclude_none=True):
        raise InputError(f"{min(idle)}: {source.data} is a stored dataset, which has been read already. Leave it out.")
    artifact = resolve(store, source.data, "dataset")
    info = artifact.as_dataset.info
    kind = kind_of(info.task)
    if asked and kind is not asked:
        raise InputError(
            f"data: dataset {artifact.id} holds {kind.holds}, not {asked.holds}. Use finetune/{kind.task}."
        )
    # A stored dataset knows its task, so only a task that was changed from the default can conflict.
    if source.task not in (None, info.task, USUAL_GLUE_TASK):
        raise InputError(f"task: dataset {artifact.id} holds {info.task}, not {source.task}. Leave task out.")

    def read(scratch: Path) -> tuple[ParsedDataset, None]:
        store.fetch(artifact, scratch)
        files = {name: scratch / f"{name}.parquet" for name in info.splits}
        schema = DatasetSchema.model_validate(info.model_dump())
        return ParsedDataset(schema, kind.label_type(schema), files, Summary(), groups=Groups.read(scratch)), None

    return PinnedData(f"the stored {info.task} dataset {artifact.id}", info.task, artifact.id, read, stored=artifact)


def config_of(model: ModelSource, store: Store, token: str | None) -> dict[str, Any]:
    """An adapter without a head has none."""
    if model.artifact:
        stored = store.load(model.artifact)
        return dict(read_json(store, stored, "config.json")) if "config.json" in stored.manifest.files else {}
    folder = Path(model.folder or str(on_this_machine(model, token, weights=False).folder))
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except ValueError:
        raise InputError(f'model: the config.json of "{model.name}" is not valid JSON. Check its files.') from None


def kind_of_model(model: ModelSource, store: Store, token: str | None) -> Kind:
    if model.artifact:
        return kind_of(store.load(model.artifact).as_model.task)
    here = on_this_machine(model, token, weights=False)
    config = config_of(here, store, token)
    return next(kind for kind in all_kinds() if kind.runs(config, Path(str(here.folder))))
