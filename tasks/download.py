"""The download task: pin the data, normalise it to Parquet, publish it."""

import logging
import tempfile
from pathlib import Path
from typing import Any, Literal

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.account import remarks
from prefect_finetune.data.audit import audit
from prefect_finetune.data.locations import Access
from prefect_finetune.data.reader.table import listed, quoted
from prefect_finetune.data.sources import demo_data, pin_data, pin_unlabelled
from prefect_finetune.data.tables import write_dataset
from prefect_finetune.keys import download_key
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.jobs import Key
from prefect_finetune.spec.orders import Execution
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import INSTRUCT, OWN_TASK, DatasetInfo, DatasetRef
from prefect_finetune.store import Artifact
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import point
from prefect_finetune.tasks.cache import find_or_make
from prefect_finetune.tasks.monitor import say
from prefect_finetune.tasks.states import step


@step("download")
def download(
    source: DataSource | None,
    sampling: Sampling,
    store: FinetuneStore,
    refresh: bool = False,
    for_training: bool = True,
    unlabelled: Literal["texts", "prompts"] | None = None,
) -> DatasetRef:
    """Put a dataset in the store. With no source, it is the bundled sample. `unlabelled` rows are to be predicted."""
    access = Access(current_settings().base_folder, hub_token(), store.access)
    if source and unlabelled:
        data = pin_unlabelled(source, access, store.opened, chat=unlabelled == "prompts")
    else:
        data = pin_data(source, access, store.opened, for_training) if source else demo_data()
    say(f"Data: {data.description}.")
    key = download_key(data.task, data.content, sampling, **data.options)
    # Under the key, not in the manifest: different files can give the same rows.
    account_path = f"readings/{key.digest}.json"

    def make(key: Key, _: object) -> Artifact:
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as name:
            (rows, hold_out), output = data.read(Path(scratch)), Path(name)
            info = write_dataset(rows, hold_out, sampling, output)
            held_out = info.splits["validation"].rows if hold_out else 0
            details = {"info": info.model_dump(), "source": data.description, "audit": audit(output, info).model_dump()}
            artifact = store.opened.publish("dataset", files_in(output), details)
        store.opened.write_record(account_path, {"account": rows.account | {"held_out": held_out}})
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
    if not data.stored and (record := store.opened.read_record(account_path)):
        _tell(record["account"], data.task)
    info = DatasetInfo.model_validate(artifact.details["info"])
    return DatasetRef(id=artifact.id, uri=artifact.uri, cached=cached, info=info)


def _tell(account: dict[str, Any], task: str) -> None:
    if account["kind"] == "unlabelled":
        say(f"Read {account['rows']:,} rows: the model reads {listed(account['text_columns'])}.")
    elif account["kind"] == INSTRUCT:
        say(
            f"Read {account['rows']:,} conversations: prompts from {listed(account['text_columns'])}, "
            f"answers from {quoted(account['label_column'])}."
        )
    elif task == OWN_TASK:
        classes = f", {len(account['labels']):,} classes" if account["labels"] else ""
        say(
            f"Read {account['rows']:,} rows: text from {listed(account['text_columns'])}, "
            f"labels from {quoted(account['label_column'])} ({account['kind']}{classes})."
        )
    if account["held_out"]:
        say(f"There is no validation data, so {account['held_out']:,} rows are held out for scoring.")
    for remark in remarks(account):
        say(remark, logging.WARNING)
