"""The fine-tune task: the engine, checkpoints, and a model in the store."""

import threading

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.models import on_this_machine
from prefect_finetune.keys import finetune_key
from prefect_finetune.spec.jobs import Key, TrainJob
from prefect_finetune.spec.orders import Execution
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import DatasetRef, ModelRef, ModelSource, Training
from prefect_finetune.store import Artifact
from prefect_finetune.tasks.cache import find_or_make
from prefect_finetune.tasks.engine import hardware_for, run_job
from prefect_finetune.tasks.prepare import merge, stage
from prefect_finetune.tasks.states import step


@step("fine-tune")
def fine_tune(
    dataset: DatasetRef, base: ModelSource, recipe: Recipe, execution: Execution, store: FinetuneStore
) -> ModelRef:
    """Train a model on this machine, resuming from a checkpoint of the same work if there is one."""
    trained_now = {}

    def make(key: Key, lock_lost: threading.Event) -> Artifact:
        hardware = hardware_for(execution, trains=True)
        model = on_this_machine(merge(base, store) if base.adapter else base, hub_token())
        if not model.artifact and (recipe.lora_rank or dataset.info.is_chat):
            # An adapter is nothing without its base, and a language model is scored beside it.
            model = model.model_copy(update={"artifact": stage(model, store).artifact})
        job = TrainJob(
            store=store.uri,
            key=key,
            dataset=dataset,
            hardware=hardware,
            model=model,
            recipe=recipe,
            checkpointing=execution.checkpointing,
            tracking=execution.tracking,
            flow_run=execution.flow_run,
            run_id=execution.run_id,
        )
        result = run_job("fine-tune", job, store, lock_lost, execution.stop_at)
        trained_now.update(result["training"])
        return store.opened.load(result["path"])

    key = finetune_key(dataset.id, base, recipe)
    artifact, cached = find_or_make(store.opened, key, make, _explain_hit, execution)
    training = Training.model_validate(trained_now or artifact.details["training"])
    return ModelRef(id=artifact.id, uri=artifact.uri, cached=cached, training=training)


def _explain_hit(model: Artifact) -> str:
    hardware = Training.model_validate(model.details["training"]).hardware
    return f"model {model.id} has this data, base and recipe, and was made on {hardware}. refresh=true trains again."
