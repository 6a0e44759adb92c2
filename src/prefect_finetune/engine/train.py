"""The train job: fetch the inputs, run the loop, publish the model."""

import json
from importlib.metadata import version
from typing import Any

from prefect_finetune import __version__
from prefect_finetune.engine import strategy
from prefect_finetune.engine.batches import Schedule
from prefect_finetune.engine.inputs import fetch_inputs
from prefect_finetune.engine.loop import Loop
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.state import TrainingState
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.references import TRAINING_FILE, Training
from prefect_finetune.store import Artifact, Store, open_store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.store.index import point


def run(job: TrainJob, session: Session) -> dict[str, Any]:
    accelerator, precision = strategy.start(job.hardware, job.recipe.precision)
    store, info = open_store(job.store), job.dataset.info
    inputs = fetch_inputs(job, job.recipe.max_length, store, session, accelerator)
    train = inputs.rows("train", info)
    model = inputs.files.for_training(info, job.recipe, train.labels, session)
    loop = Loop(
        job=job,
        session=session,
        accelerator=accelerator,
        model=model,
        state=TrainingState(accelerator, model.network, job.recipe),
        schedule=Schedule.of(job.recipe, info.splits["train"].rows),
        train=train,
        validation={split: inputs.rows(split, info) for split in info.validation},
        checkpoints=Checkpoints(store, job.key),
    )
    training = Training(
        steps=loop.schedule.steps,
        world_size=accelerator.num_processes,
        device=accelerator.device.type,
        device_name=strategy.device_name(accelerator),
        strategy=strategy.name(accelerator),
        precision=precision,
        emulated=job.hardware.emulated,
        seconds=0,
        resumed_from_step=loop.resume(),
        max_length=model.max_length,
    )
    session.note(f"Training for {training.steps:,} steps on {training.hardware}.")
    if loop.schedule.warmup_steps > training.steps:
        session.warn("warmup_steps is more than the number of steps, so lr is never reached.")
    session.defer_signals()
    loop.run()
    if not accelerator.is_main_process:
        return {}

    training = training.model_copy(update={"seconds": round(loop.state.position.seconds, 3)})
    artifact = _publish(job, loop, training, store)
    point(store, job.key, artifact, job.run_id)
    loop.checkpoints.clear()
    return {"path": artifact.path, "training": training.model_dump()}


def _publish(job: TrainJob, loop: Loop, training: Training, store: Store) -> Artifact:
    folder = loop.session.folder / "export"
    loop.model.export(folder)
    origin = {
        "dataset": job.dataset.id,
        "task": job.dataset.info.task,
        "base_model": job.model.version,
        "recipe": job.recipe.model_dump(),
    }
    # This file is part of the id, so it holds what made the weights and nothing about when or how fast.
    made_by = training.model_dump(exclude={"seconds", "resumed_from_step"})
    history = loop.state.position.model_dump(include={"steps", "epochs"})
    (folder / TRAINING_FILE).write_text(json.dumps(origin | {"training": made_by, "history": history}))
    packages = {name: version(name) for name in ("torch", "transformers", "accelerate")}
    details = origin | {
        "base_model_name": job.model.name,
        "training": training.model_dump(),
        "packages": packages | {"prefect-finetune": __version__},
        "flow_run": job.flow_run,
    }
    return store.publish("model", files_in(folder), details)
