"""The download task: pin the data, normalise it to Parquet, publish it."""

import logging
import tempfile
from pathlib import Path
from typing import Any

from prefect_finetune.blocks.database import database
from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.audit import audit
from prefect_finetune.data.pinning import Access
from prefect_finetune.data.summary import remarks
from prefect_finetune.data.tables import info_of, write_dataset
from prefect_finetune.formatting import listed
from prefect_finetune.keys import download_key
from prefect_finetune.kinds import kind_of, reader_of
from prefect_finetune.lineage.columns import find_notes, store_notes
from prefect_finetune.report.progress import log
from prefect_finetune.settings import current_settings
from prefect_finetune.sources import demo_data, pin_data, pin_unlabelled
from prefect_finetune.spec.jobs import Execution, Key
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.store import Artifact
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import key_target, point
from prefect_finetune.tasks.base import find_or_make, step


@step("download")
def download(
    source: DataSource | None,
    sampling: Sampling,
    store: FinetuneStore,
    refresh: bool = False,
    for_training: bool = True,
    unlabelled: str | None = None,
    by_content: bool = False,
) -> DatasetRef:
    """Put a dataset in the store. With no source, it is the bundled sample. `unlabelled` is a kind's `inputs`."""
    access = Access(current_settings().base_folder, hub_token(), store.access, database)
    if source and unlabelled:
        data = pin_unlabelled(source, access, store.opened, reader_of(unlabelled))
    else:
        data = pin_data(source, access, store.opened, for_training, by_content) if source else demo_data()
    log(f"Data: {data.description}.")
    first_key = download_key(data.task, data.content, sampling, **data.options)
    key = download_key(data.task, data.content, sampling, **data.options, reader=data.reader)
    # Under the key, not in the manifest: different files can give the same rows.
    summary_path = f"readings/{key.digest}.json"

    def make(key: Key, _: object) -> Artifact:
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as name:
            (rows, hold_out), output = data.read(Path(scratch)), Path(name)
            (notes := Path(scratch, "notes")).mkdir()
            info = write_dataset(rows, hold_out, sampling, output, notes)
            held_out = info.splits["validation"].rows if hold_out else 0
            counts = audit(output, info, kind_of(info.task).classes_of)
            details = {"info": info.model_dump(), "source": data.description, "audit": counts.model_dump()}
            artifact = store.opened.publish("dataset", files_in(output), details)
            store_notes(store.opened, artifact, key.digest, notes)
        store.opened.write_record(summary_path, {"account": rows.summary | {"held_out": held_out}})
        point(store.opened, key, artifact)
        return artifact

    if data.stored and sampling == Sampling():
        artifact, cached = data.stored, True
    else:
        artifact, cached = find_or_make(
            store.opened,
            key,
            make,
            lambda hit: f"the data is unchanged since dataset {hit.id}.",
            Execution(refresh=refresh),
        )
        # A newer reader that finds the same rows has changed nothing.
        cached = cached or (key != first_key and not refresh and key_target(store.opened, first_key) == artifact.path)
    info = info_of(artifact)
    if record := None if data.stored else store.opened.read_record(summary_path):
        _log_reading(record["account"], info.task)
    was_split = bool(record and record["account"]["held_out"])
    reading = None if artifact is data.stored else key.digest
    others, lines = (find_notes(store.opened, artifact, what, reading) for what in ("columns", "lines"))
    return DatasetRef(
        id=artifact.id,
        uri=artifact.uri,
        cached=cached,
        info=info,
        source=data.description,
        other_columns=others,
        lines=lines,
        was_split=was_split,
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
