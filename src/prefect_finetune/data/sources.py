"""A dataset pinned to its content, and the way from there to its stored form."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefect_finetune.data import cards
from prefect_finetune.data.account import Gathered
from prefect_finetune.data.conversations import gather_conversations, holds_conversations
from prefect_finetune.data.gather import gather
from prefect_finetune.data.glue import GLUE
from prefect_finetune.data.locations import Access, Files, Located, locate
from prefect_finetune.data.reader import open_table
from prefect_finetune.data.reader.files import File
from prefect_finetune.data.reader.table import Table, listed
from prefect_finetune.data.tables import HoldOut, in_split_order
from prefect_finetune.data.unlabelled import gather_unlabelled
from prefect_finetune.errors import InputError
from prefect_finetune.keys import digest, file_digest
from prefect_finetune.spec.reading import GLUE_DATA, DataSource, GlueSource, Reading
from prefect_finetune.spec.references import INSTRUCT, OWN_TASK, DatasetInfo, Objective
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import resolve

DEMO = Objective(
    task="tickets", text_columns=["text"], labels=["account", "billing", "bug", "delivery"], metrics=["accuracy"]
)
_DEMO_FOLDER = Path(__file__).parent
_DEFAULT_FRACTION = 0.1
_PLACES = {"data", "data_revision", "validation_data", "task"}


@dataclass(frozen=True)
class PinnedData:
    description: str
    task: str
    content: str
    """Changes whenever the rows could: a commit, a digest of files, or an artifact's id."""
    read: Callable[[Path], tuple[Gathered, HoldOut | None]]
    """Given an empty folder to work in."""
    options: dict[str, Any] = field(default_factory=dict)
    stored: Artifact | None = None


def _glue_task(source: DataSource, access: Access) -> str | None:
    """With no task named, only GLUE itself is taken for GLUE."""
    if source.task or source.subset or source.text_columns or source.label_column or source.kind == INSTRUCT:
        return source.task
    folder, default = access.base_folder / Path(source.data).expanduser(), GlueSource().task
    is_glue = source.data == GLUE_DATA or (cards.has_configs(folder) and (folder / default).is_dir())
    return default if is_glue else None


def _tables(files: Files, options: Reading, scratch: Path) -> dict[str, list[Table]]:
    splits = {}
    for split in in_split_order(files.splits):
        if not re.fullmatch(r"[\w.]+", split):
            raise InputError(f'data: the split "{split}" is oddly named. Rename it.')
        splits[split] = [open_table(file, options, scratch) for file in files.splits[split]]
        for table, file in zip(splits[split], files.splits[split], strict=True):
            table.class_names |= file.class_names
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


def pin_data(source: DataSource, access: Access, store: Store | None = None, for_training: bool = True) -> PinnedData:
    """Without `for_training`, nothing is held out and a lone file is all there is to score."""
    options = source.model_dump(exclude=_PLACES, exclude_none=True)
    if store and source.data.startswith("@"):
        return _stored(source, store)
    task = _glue_task(source, access)
    main = locate("data", source.data, access, source.data_revision, source.subset, task)
    extra = locate("validation_data", source.validation_data, access) if source.validation_data else None

    def read(scratch: Path) -> tuple[Gathered, HoldOut | None]:
        files = main.fetch(scratch)
        splits = dict(files.splits)
        if extra:
            (scratch / "extra").mkdir()
            splits = {name: group for name, group in splits.items() if not name.startswith("validation")}
            splits["validation"] = _validation_files(extra, scratch / "extra")
        elif not for_training and list(splits) == ["train"]:
            splits = {"validation": splits["train"]}
        splits_itself = for_training and "train" in splits and not any(name.startswith("validation") for name in splits)
        for name in () if splits_itself else {"validation_fraction", "split_seed"} & options.keys():
            raise InputError(f"{name}: no rows are held out, since there are already rows to score on. Leave it out.")
        tables = _tables(Files(splits, files.notes), source.part(Reading), scratch)
        if not task and holds_conversations(next(iter(tables.values()))[0], source.part(Reading)):
            rows = gather_conversations(tables, source.part(Reading), scratch)
        else:
            rows = gather(tables, source.part(Reading), GLUE[task] if task else None, scratch)
        _require_unchanged(main, extra)
        hold_out = HoldOut(source.validation_fraction or _DEFAULT_FRACTION, source.split_seed or 0)
        return rows, hold_out if splits_itself else None

    keyed = options | {
        "validation_data": extra and extra.content,
        "scoring_only": None if for_training or task else True,
    }
    description = (f"{task} in " if task else "") + main.description + (f" and {extra.description}" if extra else "")
    return PinnedData(description, task or OWN_TASK, main.content, read, keyed)


def _stored_files(artifact: Artifact, store: Store) -> Located:
    info = DatasetInfo.model_validate(artifact.details["info"])

    def fetch(scratch: Path) -> Files:
        store.fetch(artifact, scratch / "stored")
        names = {"label": info.labels} if info.labels else {}
        files = {split: scratch / "stored" / f"{split}.parquet" for split in info.splits}
        return Files({split: [File(path, f"@{artifact.id}", class_names=names)] for split, path in files.items()})

    return Located(f"the stored dataset {artifact.id}", artifact.id, fetch)


def pin_unlabelled(source: DataSource, access: Access, store: Store, chat: bool) -> PinnedData:
    """Rows to predict. Of several splits, they are the test split, or else the validation split."""
    if source.data.startswith("@"):
        main = _stored_files(resolve(store, source.data, "dataset"), store)
    else:
        main = locate("data", source.data, access, source.data_revision, source.subset)

    def read(scratch: Path) -> tuple[Gathered, None]:
        files = main.fetch(scratch)
        split = "test" if "test" in files.splits else in_split_order(files.splits)[:2][-1]
        notes = files.notes + [f"Of the splits {listed(list(files.splits))}, only {split} is read."] * (
            len(files.splits) > 1
        )
        tables = _tables(Files({split: files.splits[split]}, notes), source.part(Reading), scratch)
        rows = gather_unlabelled(tables[split], source.part(Reading), chat, scratch)
        _require_unchanged(main)
        return rows, None

    options = source.model_dump(exclude=_PLACES, exclude_none=True) | {"unlabelled": True}
    return PinnedData(main.description, INSTRUCT if chat else OWN_TASK, main.content, read, options)


def demo_data() -> PinnedData:
    paths = {split: _DEMO_FOLDER / f"tickets_{split}.jsonl" for split in ("train", "validation")}
    files = Files({split: [File(path, path.name)] for split, path in paths.items()})
    return PinnedData(
        "the bundled sample of model-written, model-labelled support tickets",
        DEMO.task,
        digest({split: file_digest(path) for split, path in paths.items()}),
        lambda scratch: (gather(_tables(files, Reading(), scratch), Reading(), DEMO, scratch), None),
    )


def _stored(source: DataSource, store: Store) -> PinnedData:
    for name in source.model_dump(exclude={"data", "task", *["kind"] * (source.kind == INSTRUCT)}, exclude_none=True):
        raise InputError(f"{name}: {source.data} is a stored dataset, which has been read already. Leave it out.")
    artifact = resolve(store, source.data, "dataset")
    info = DatasetInfo.model_validate(artifact.details["info"])
    if source.kind == INSTRUCT and not info.is_chat:
        raise InputError(f"data: dataset {artifact.id} holds labelled texts, not conversations. Use finetune/text.")
    # A stored dataset knows its task, so only a task that was changed from the default can conflict.
    if source.task not in (None, info.task, GlueSource().task):
        raise InputError(f"task: dataset {artifact.id} holds {info.task}, not {source.task}. Leave task out.")

    def read(scratch: Path) -> tuple[Gathered, None]:
        files = {name: store.fetch(artifact, scratch, [f"{name}.parquet"]) / f"{name}.parquet" for name in info.splits}
        return Gathered(Objective.model_validate(info.model_dump()), files, {"skipped_rows": [], "warnings": []}), None

    return PinnedData(f"the stored {info.task} dataset {artifact.id}", info.task, artifact.id, read, stored=artifact)
