"""The download task: pin the data, normalise it to Parquet, publish it."""

import logging
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefect_finetune.blocks.database import database
from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.pinning import Access
from prefect_finetune.data.summary import remarks
from prefect_finetune.data.tables import info_of
from prefect_finetune.data.writing import write_dataset
from prefect_finetune.formatting import listed
from prefect_finetune.keys import download_key
from prefect_finetune.kinds import kind_of, reader_of
from prefect_finetune.lineage.columns import (
    find_notes,
    read_reading,
    store_notes,
    text_columns_in,
    trained_columns,
    write_reading,
)
from prefect_finetune.lineage.rows import training_rows, training_sets
from prefect_finetune.report.progress import log
from prefect_finetune.settings import current_settings
from prefect_finetune.sources import PinnedData, demo_data, pin_data, pin_unlabelled
from prefect_finetune.spec.jobs import Execution, Key
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.records import Audit
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import point
from prefect_finetune.tasks.base import find_or_make, step


@step("download")
def download(
    source: DataSource | None,
    sampling: Sampling,
    store: FinetuneStore,
    refresh: bool = False,
    for_training: bool = True,
    unlabelled: str | None = None,
    models: Sequence[ModelSource] = (),
) -> DatasetRef:
    """Put a dataset in the store. With no source, it is the bundled sample. `unlabelled` is a kind's `inputs`.

    `models` will run over the rows, or be trained further. No row that they have learned is scored.
    """
    opened = store.opened
    access = Access(current_settings().base_folder, hub_token(), store.access, database)
    if source and unlabelled:
        data = pin_unlabelled(source, access, opened, reader_of(unlabelled), trained_columns(opened, *models))
    else:
        data = pin_data(source, access, opened, for_training) if source else demo_data()
    log(f"Data: {data.description}.")
    learned = [] if unlabelled else [each for each in training_sets(opened, models) if opened.peek(f"datasets/{each}")]
    if data.stored and _audit(data.stored).left_out is not None:  # its own train split has been seen to
        learned = [each for each in learned if each != data.stored.id]
        if not learned and sampling == Sampling():
            return _reference(opened, data, data.stored, None, cached=True)
    key = download_key(data.task, data.content, sampling, **data.options, learned=learned or None)

    def make(key: Key, _: object) -> Artifact:
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as name:
            (rows, hold_out), output = data.read(Path(scratch)), Path(name)
            (notes := Path(scratch, "notes")).mkdir()
            trained = None if unlabelled else training_rows(opened, learned)
            info, audit = write_dataset(rows, hold_out, kind_of(rows.schema.task), sampling, output, notes, trained)
            details = {"info": info.model_dump(), "source": data.description, "audit": audit.model_dump()}
            artifact = opened.publish("dataset", files_in(output), details)
            store_notes(opened, artifact, key.digest, notes)
        counts = {"held_out": info.splits["validation"].rows if hold_out else 0, "left_out": audit.left_out}
        write_reading(opened, key.digest, rows.summary | counts)
        point(opened, key, artifact)
        return artifact

    artifact, cached = find_or_make(
        opened, key, make, lambda hit: f"the data is unchanged since dataset {hit.id}.", Execution(refresh=refresh)
    )
    is_as_stored = data.stored is not None and artifact.id == data.stored.id
    return _reference(opened, data, artifact, None if is_as_stored else key.digest, cached or is_as_stored)


def _audit(dataset: Artifact) -> Audit:
    return Audit.model_validate(dataset.details["audit"])


def _reference(store: Store, data: PinnedData, artifact: Artifact, reading: str | None, cached: bool) -> DatasetRef:
    """`reading` is the key under which the files were read, unless the dataset was taken as it is stored."""
    info, summary = info_of(artifact), read_reading(store, reading) if reading else {}
    left_out = Counter[str](summary.get("left_out"))
    if data.stored:
        left_out.update(_audit(data.stored).left_out)
    elif summary:
        _log_reading(summary, info.task)
    return DatasetRef(
        id=artifact.id,
        uri=artifact.uri,
        cached=cached,
        info=info,
        source=data.description,
        other_columns=find_notes(store, artifact, "columns", reading),
        lines=find_notes(store, artifact, "lines", reading),
        left_out=left_out,
        text_columns=text_columns_in(summary),
    )


def _log_reading(summary: dict[str, Any], task: str) -> None:
    if summary["kind"] == "unlabelled":
        log(f"Read {summary['rows']:,} rows: the model reads {listed(summary['text_columns'])}.")
    elif line := kind_of(task).describe_reading(summary, task):
        log(line)
    if summary["held_out"]:
        log(f"There is no validation data, so {summary['held_out']:,} rows are held out for scoring.")
    for remark in remarks(summary):
        log(remark, logging.WARNING)
