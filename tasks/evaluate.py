"""The evaluate task: a fresh engine process scores the model as it is stored."""

import threading

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.models import on_this_machine, stored_model
from prefect_finetune.keys import evaluate_key
from prefect_finetune.spec.jobs import EvaluateJob, Key
from prefect_finetune.spec.orders import Execution
from prefect_finetune.spec.parameters import Scoring
from prefect_finetune.spec.references import DatasetRef, EvaluationRef, ModelRef, ModelSource
from prefect_finetune.store import Artifact
from prefect_finetune.tasks.cache import find_or_make
from prefect_finetune.tasks.engine import hardware_for, run_job
from prefect_finetune.tasks.states import step


@step("evaluate")
def evaluate(
    dataset: DatasetRef,
    model: ModelRef | ModelSource,
    scoring: Scoring,
    execution: Execution,
    store: FinetuneStore,
    trust_remote_code: bool = False,
) -> EvaluationRef:
    """Predict every row that is not a training row, and score the splits that have labels."""
    source = (
        model
        if isinstance(model, ModelSource)
        else stored_model(store.opened.load(f"models/{model.id}"), trust_remote_code)
    )

    def make(key: Key, lock_lost: threading.Event) -> Artifact:
        job = EvaluateJob(
            store=store.uri,
            key=key,
            dataset=dataset,
            hardware=hardware_for(execution),
            model=on_this_machine(source, hub_token()),
            scoring=scoring,
            run_id=execution.run_id,
        )
        return store.opened.load(run_job("evaluate", job, store, lock_lost, execution.stop_at)["path"])

    artifact, cached = find_or_make(
        store.opened,
        evaluate_key(dataset.id, source, scoring),
        make,
        lambda _: "this model was already scored on these rows.",
        execution,
    )
    return EvaluationRef(id=artifact.id, uri=artifact.uri, cached=cached, **artifact.details)
