"""The predict task: a model over unlabelled rows, and the file that the user asked for."""

import tempfile
import threading
from pathlib import Path

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.models import on_this_machine
from prefect_finetune.data.outputs import Destination
from prefect_finetune.keys import predict_key
from prefect_finetune.spec.jobs import Key, PredictJob
from prefect_finetune.spec.orders import Execution
from prefect_finetune.spec.parameters import Predicting
from prefect_finetune.spec.references import PREDICTIONS_FILE, DatasetRef, ModelSource, PredictionsRef
from prefect_finetune.store import Artifact
from prefect_finetune.tasks.cache import find_or_make
from prefect_finetune.tasks.engine import hardware_for, run_job
from prefect_finetune.tasks.states import step


@step("predict")
def predict(
    dataset: DatasetRef, model: ModelSource, predicting: Predicting, execution: Execution, store: FinetuneStore
) -> PredictionsRef:
    """Run a model over every row on this machine, after the shards that an earlier attempt finished."""
    resumed = {}

    def make(key: Key, lock_lost: threading.Event) -> Artifact:
        job = PredictJob(
            store=store.uri,
            key=key,
            dataset=dataset,
            hardware=hardware_for(execution),
            model=on_this_machine(model, hub_token()),
            predicting=predicting,
            shard_rows=execution.shard_rows,
            run_id=execution.run_id,
        )
        result = run_job("predict", job, store, lock_lost, execution.stop_at)
        resumed["resumed_from_row"] = result["resumed_from_row"]
        return store.opened.load(result["path"])

    key = predict_key(dataset.id, model, predicting)
    artifact, cached = find_or_make(
        store.opened, key, make, lambda _: "this model has already been run over these rows in this way.", execution
    )
    return PredictionsRef(id=artifact.id, uri=artifact.uri, cached=cached, **artifact.details, **resumed)


def deliver(predictions: PredictionsRef, destination: Destination, store: FinetuneStore) -> None:
    with tempfile.TemporaryDirectory() as folder:
        artifact = store.opened.load(f"predictions/{predictions.id}")
        destination.write(store.opened.fetch(artifact, Path(folder)) / PREDICTIONS_FILE)
