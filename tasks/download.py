"""The download task: pin the data, normalise it to Parquet, publish it."""

import tempfile
from pathlib import Path

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.sources import demo_data, pin_data
from prefect_finetune.data.tables import write_dataset
from prefect_finetune.keys import download_key
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.jobs import Key
from prefect_finetune.spec.orders import Execution
from prefect_finetune.spec.parameters import DataSource, Sampling
from prefect_finetune.spec.references import DatasetInfo, DatasetRef
from prefect_finetune.store import Artifact
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import point
from prefect_finetune.tasks.cache import find_or_make
from prefect_finetune.tasks.monitor import say
from prefect_finetune.tasks.states import step


@step("download")
def download(source: DataSource | None, sampling: Sampling, store: FinetuneStore, refresh: bool = False) -> DatasetRef:
    """Put a dataset in the store. With no source, it is the bundled sample."""
    data = pin_data(source, store.opened, current_settings().base_folder, hub_token()) if source else demo_data()
    say(f"Data: {data.description}.")

    def make(key: Key, _: object) -> Artifact:
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as output:
            info = write_dataset(data.read(Path(scratch)), data.objective, sampling, Path(output))
            details = {"info": info.model_dump(), "source": data.description}
            artifact = store.opened.publish("dataset", files_in(Path(output)), details)
        point(store.opened, key, artifact)
        return artifact

    if data.stored and sampling == Sampling():
        artifact, cached = data.stored, True
    else:
        key = download_key(data.objective.task, data.content, sampling)
        artifact, cached = find_or_make(
            store.opened,
            key,
            make,
            lambda hit: f"the data is unchanged since dataset {hit.id}.",
            Execution(refresh=refresh),
        )
    info = DatasetInfo.model_validate(artifact.details["info"])
    return DatasetRef(id=artifact.id, uri=artifact.uri, cached=cached, info=info)
