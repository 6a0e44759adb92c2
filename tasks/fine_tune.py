"""The fine-tune task: the engine, checkpoints, and a model in the store."""

import logging
import threading

from prefect.runtime import flow_run

from prefect_finetune.errors import Cancelled
from prefect_finetune.kinds import kind_of
from prefect_finetune.nodes.local import Nodes, R
from prefect_finetune.report.events import materialize
from prefect_finetune.report.progress import log
from prefect_finetune.run import Run
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.references import ModelRef, ModelSource, Record
from prefect_finetune.spec.results import Trained
from prefect_finetune.store import Artifact
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.tasks.base import STOPS, step
from prefect_finetune.tasks.cache import cache_entry, key_lock
from prefect_finetune.tasks.stage import merge, stage, within_reach


@step("fine-tune")
def fine_tune(run: Run[TrainJob], nodes: Nodes) -> ModelRef:
    """Train a model, resuming from a checkpoint of the same work if there is one."""
    store = run.store.opened
    with cache_entry(store, run.job.key, _explain_hit, run.execution) as entry:
        if entry.artifact:
            model = entry.artifact
            training = model.as_model.training
        else:
            result = _train(run, nodes, Trained, entry.lock_lost)
            model = store.load(result.path)
            training = result.training
    if entry.cached and run.job.tracking.track:
        log("track: the model is cached, so there is no training to log. refresh=true trains again.", logging.WARNING)
    materialize(store, model, [f"datasets/{run.job.dataset.id}", run.job.model.artifact])
    return ModelRef(id=model.id, uri=model.uri, cached=entry.cached, training=training)


@step("fine-tune")
def fine_tune_until_pause(run: Run[TrainJob], nodes: Nodes) -> None:
    """Train up to the job's `pause_at`, and leave a checkpoint and its scores in the store."""
    with key_lock(run.store.opened, run.own_key) as lost:
        _train(run, nodes, Record, lost)


def _train(run: Run[TrainJob], nodes: Nodes, shape: type[R], lock_lost: threading.Event | None) -> R:
    needs_folds = run.job.recipe.target_accuracy and not run.job.pause_at
    folds = [each.path for each in run.fold_answers()] if needs_folds else []
    extras = run.job.extras.with_teacher(lambda teacher: within_reach(teacher, nodes))
    job = run.job_for_the_engine(
        model=base_for_training(run, nodes), extras=extras, flow_run=flow_run.name, folds=folds
    )
    try:
        return nodes.launch("fine-tune", job, shape, lock_lost)
    except (*STOPS, Cancelled) as stop:
        if saved := Checkpoints(run.store.opened, run.own_key).newest_step():
            stop.add_note(f"Step {saved:,} is saved, and the same parameters resume from it.")
        raise


def base_for_training(run: Run[TrainJob], nodes: Nodes) -> ModelSource:
    """This is done before a machine is rented."""
    job = run.job
    model = within_reach(merge(job.model, run.store) if job.model.adapter else job.model, nodes)
    result_needs_base = job.recipe.lora_rank or kind_of(job.dataset.info.task).scored_beside_base
    if result_needs_base and not model.artifact:
        return model.model_copy(update={"artifact": stage(job.model, run.store).artifact})
    return model


def _explain_hit(model: Artifact) -> str:
    hardware = model.as_model.training.hardware
    return f"model {model.id} has this data, base and recipe, and was made on {hardware}. refresh=true trains again."
