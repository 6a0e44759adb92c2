"""The download task: pin the data, normalise it to Parquet, publish it."""

import logging
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from prefect_finetune.blocks.database import database
from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.pinning import Access
from prefect_finetune.data.summary import Summary
from prefect_finetune.data.writing import write_dataset
from prefect_finetune.formatting import listed
from prefect_finetune.keys import download_key
from prefect_finetune.kinds import kind_of, reader_of
from prefect_finetune.lineage.columns import (
    find_notes,
    read_reading,
    store_notes,
    trained_columns,
    write_reading,
)
from prefect_finetune.lineage.rows import training_rows, training_sets
from prefect_finetune.report.events import materialize
from prefect_finetune.report.progress import log
from prefect_finetune.settings import current_settings
from prefect_finetune.sources import PinnedData, demo_data, pin_data, pin_unlabelled
from prefect_finetune.spec.jobs import Execution, Key
from prefect_finetune.spec.labelling import labelling_path
from prefect_finetune.spec.manifests import DatasetDetails
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import point
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.cache import cache_entry


@step("download")
def download(
    source: DataSource | None,
    sampling: Sampling,
    store: FinetuneStore,
    refresh: bool = False,
    for_training: bool = True,
    unlabelled: str | None = None,
    models: Sequence[ModelSource] = (),
    learned: Sequence[DatasetRef] = (),
    holds_out: bool = True,
) -> DatasetRef:
    """Put a dataset in the store. With no source, it is the bundled sample. `unlabelled` is a kind's `inputs`.

    `models` will run over the rows, or be trained further. No row that they have learned is scored, and none that
    the datasets in `learned` will teach them.
    """
    opened = store.opened
    access = Access(current_settings().base_folder, hub_token(), store.access, database)
    if source and unlabelled:
        data = pin_unlabelled(source, access, opened, reader_of(unlabelled), trained_columns(opened, *models))
    else:
        data = pin_data(source, access, opened, for_training, holds_out) if source else demo_data()
    log(f"Data: {data.description}.")
    known = [] if unlabelled else [each for each in training_sets(opened, models) if opened.peek(f"datasets/{each}")]
    known = sorted({*known, *(each.id for each in learned)})
    if data.stored and data.stored.as_dataset.scores_no_trained_rows:
        known = [each for each in known if each != data.stored.id]
        if not known and sampling == Sampling():
            return _reference(opened, data, data.stored, None, cached=True)
    key = download_key(data.task, data.content, sampling, **data.options, learned=known or None)
    with cache_entry(opened, key, _explain_hit, Execution(refresh=refresh)) as entry:
        artifact = entry.artifact or _publish(opened, key, data, sampling, None if unlabelled else known)
    if not unlabelled:
        materialize(opened, artifact, [data.stored.path] if data.stored and data.stored.id != artifact.id else [])
    is_as_stored = data.stored is not None and artifact.id == data.stored.id
    return _reference(opened, data, artifact, None if is_as_stored else key.digest, entry.cached or is_as_stored)


def _explain_hit(dataset: Artifact) -> str:
    return f"the data is unchanged since dataset {dataset.id}."


def _publish(store: Store, key: Key, data: PinnedData, sampling: Sampling, learned: list[str] | None) -> Artifact:
    """`learned` are the datasets whose training rows must not be scored, or None if no row is to be."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as output:
        rows, hold_out = data.read(Path(scratch))
        notes = Path(scratch, "notes")
        notes.mkdir()
        trained = None if learned is None else training_rows(store, learned)
        info, audit = write_dataset(rows, hold_out, kind_of(rows.schema.task), sampling, Path(output), notes, trained)
        details = DatasetDetails(info=info, source=data.description, audit=audit)
        artifact = store.publish("dataset", files_in(Path(output)), details)
        store_notes(store, artifact, key.digest, notes)
    labelling = store.read_record(labelling_path(data.stored.id)) if data.stored else None
    if labelling:  # a sample of model-labelled rows is model-labelled too
        store.write_record(labelling_path(artifact.id), labelling)
    counts = {"held_out": info.splits["validation"].rows if hold_out else 0, "left_out": audit.left_out}
    write_reading(store, key.digest, rows.summary.model_copy(update=counts))
    point(store, key, artifact)
    return artifact


def _reference(store: Store, data: PinnedData, artifact: Artifact, reading: str | None, cached: bool) -> DatasetRef:
    """`reading` is the key under which the files were read, unless the dataset was taken as it is stored."""
    info = artifact.as_dataset.info
    summary = read_reading(store, reading) if reading else Summary()
    left_out = Counter[str](summary.left_out)
    if data.stored:
        audit = data.stored.as_dataset.audit
        left_out.update(audit.left_out if audit else None)
    elif summary.rows:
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
        text_columns=summary.own_text_columns,
        was_split=bool(summary.held_out),
    )


def _log_reading(summary: Summary, task: str) -> None:
    if summary.kind == "unlabelled":
        log(f"Read {summary.rows:,} rows: the model reads {listed(summary.text_columns)}.")
    elif line := kind_of(task).describe_reading(summary, task):
        log(line)
    if summary.held_out:
        log(f"There is no validation data, so {summary.held_out:,} rows are held out for scoring.")
    for remark in summary.remarks:
        log(remark, logging.WARNING)
