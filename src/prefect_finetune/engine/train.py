"""The train job: fetch the inputs, run the loop, publish the model."""

import gc
import json
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np
from accelerate.utils import broadcast_object_list, gather_object

from prefect_finetune import __version__
from prefect_finetune.engine.batches import Indices, Schedule, set_aside
from prefect_finetune.engine.inputs import Inputs, fetch_inputs
from prefect_finetune.engine.loop import Loop
from prefect_finetune.engine.objective import Objective
from prefect_finetune.engine.rounding import harm_of_rounding
from prefect_finetune.engine.saving import Checkpointer
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.state import TrainingState
from prefect_finetune.engine.strategy import Strategy, ranks
from prefect_finetune.engine.tokens import Tokens
from prefect_finetune.engine.trackers import Trackers
from prefect_finetune.engine.unseen import find_threshold, publish_fold, rows_of_fold
from prefect_finetune.errors import InputError, NonFiniteLoss
from prefect_finetune.formatting import counted
from prefect_finetune.keys import pause_key, pause_path, reference_key, tokens_key
from prefect_finetune.kinds import parts_of
from prefect_finetune.planning.layout import choose_precision
from prefect_finetune.planning.memory import Machine
from prefect_finetune.spec.groups import Groups, newest_rows
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.manifests import ModelDetails
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.records import PauseRecord
from prefect_finetune.spec.references import TRAINING_FILE, Training
from prefect_finetune.spec.results import Stored, Trained
from prefect_finetune.store import Artifact, Store, open_store
from prefect_finetune.store.artifacts import fetched, files_in
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.store.index import look_up, point

_REFERENCE_FILE = "reference.npy"


def _set_aside(train: Tokens, groups: Groups | None, recipe: Recipe) -> Indices:
    if not recipe.sets_rows_aside:
        return np.zeros(0, np.int64)
    count = recipe.rows_set_aside(len(train))
    groups = groups and groups.only(train.sources(np.arange(len(train))))
    if groups and groups.times is not None:
        rows = np.flatnonzero(newest_rows(groups.times, count))
    else:
        rows = set_aside(groups.prints.astype(np.int64) if groups else train.fingerprints(), train.strata(), count)
    if not len(rows):
        raise InputError("keep: there are too few training rows to set any aside. Add rows, or keep the last step.")
    return rows


def _load(job: TrainJob, inputs: Inputs, train: Tokens, strategy: Strategy) -> Objective[Any]:
    loading = strategy.loading(frozen=bool(job.recipe.lora_rank), quantized=job.recipe.quantize != "none")
    return inputs.files.for_training(job.dataset.info, job.recipe, train, loading, inputs.session)


def _strategy_in_fp32(job: TrainJob, inputs: Inputs, machine: Machine, harm: str) -> Strategy:
    inputs.session.note(f"precision: {harm}, so it is trained in fp32.")
    try:
        recipe = job.recipe.model_copy(update={"precision": "fp32"})
        return inputs.strategy(ranks.rejoin_in_fp32(job.hardware), machine, recipe, "fp32")
    except InputError as error:
        raise InputError(f"precision: {harm}, and in fp32 it does not fit. {error}") from None


def _checkpoints(job: TrainJob, schedule: Schedule, store: Store) -> Checkpoints:
    """A run that is already past a pause starts again for it, apart from its own checkpoints."""
    own = Checkpoints(store, job.key)
    if job.pause_at and own.newest_step() > schedule.step_at(job.pause_at):
        return Checkpoints(store, pause_key(job.key, job.pause_at))
    return own


def set_up(job: TrainJob, store: Store, session: Session) -> tuple[Loop, Inputs, int]:
    """The loop, its inputs, and the number of parameters that it trains."""
    recipe = job.recipe
    machine = ranks.claim_machine(job.hardware)
    takes_fp16 = parts_of(job.dataset.info.task).load_engine().files.takes_fp16
    precision = choose_precision(recipe.precision, job.hardware.device, machine.bf16, takes_fp16)
    accelerator = ranks.join(job.hardware, precision)
    if recipe.precision == "auto" and len(set(gather_object([machine.bf16]))) > 1:
        raise InputError("precision: some of these devices have bf16 and some do not. Set it, or choose like machines.")
    inputs = fetch_inputs(job, store, session, accelerator)
    strategy = inputs.strategy(accelerator, machine, recipe, precision)
    train = inputs.rows("train")
    validation = {split: inputs.rows(split) for split in job.dataset.info.validation if job.fold is None}
    model = _load(job, inputs, train, strategy)
    harm = None if precision == "fp32" else harm_of_rounding(model, train, strategy)
    if harm and recipe.precision == "auto":
        del model
        gc.collect()  # there may be room for only one of the two
        strategy = _strategy_in_fp32(job, inputs, machine, harm.reason)
        model = _load(job, inputs, train, strategy)
    elif harm and harm.is_fatal:
        raise InputError(f"precision: {harm.reason}. Set precision=fp32.")
    elif harm:
        session.caveat("precision", f"precision: {harm.reason}, so it may train badly. Set precision=fp32.")
    fold = rows_of_fold(job, inputs)
    aside = np.setdiff1d(_set_aside(train, Groups.read(inputs.dataset), recipe), fold)
    schedule = Schedule.of(recipe, len(train), np.union1d(aside, fold))
    model.before_training(inputs, strategy, train, schedule.rows)
    trained = model.network.num_parameters(only_trainable=True)
    strategy.prepare(model.network, recipe)
    state = TrainingState(strategy)
    checkpointer = Checkpointer(state, _checkpoints(job, schedule, store), session)
    trackers = Trackers(job, store, session)
    loop = Loop(job, session, strategy, model, state, schedule, train, validation, aside, checkpointer, trackers)
    return loop, inputs, trained


def attach_references(loop: Loop, inputs: Inputs, store: Store) -> None:
    """Give the rows the untrained network's outputs, which are stored for later runs.

    Every rank must call this, before a checkpoint changes the weights.
    """
    job = loop.job
    strategy = loop.strategy
    session = loop.session
    tokens = tokens_key(job.dataset.id, inputs.files.identity, inputs.max_length)
    # Rounding differs with each of these, and the first step's rewards should be zero.
    arithmetic = {"device": strategy.device.type, "precision": strategy.layout.precision}
    arithmetic |= {"quantize": job.recipe.quantize, "frozen": str(bool(job.recipe.lora_rank))}
    for split, rows in {"train": loop.train, **loop.validation}.items():
        key = reference_key(tokens, job.model, split, **arithmetic)
        first = strategy.accelerator.is_main_process
        values = None
        stored = look_up(store, [key]).artifact if first else None
        if stored:
            with fetched(store, stored, _REFERENCE_FILE) as file:
                values = np.load(file)
        (rows.reference,) = broadcast_object_list([values])
        if rows.reference is not None:
            session.note(f"Using the stored reference outputs for {split}.")
            continue
        session.note(f"Running the base model over the {counted(len(rows), 'row')} of {split}, as the reference.")
        rows.reference = loop.model.row_outputs(strategy, rows, session.counting(len(rows))).numpy()
        if not np.isfinite(rows.reference).all():
            raise NonFiniteLoss.in_outputs("The base model")
        if first:
            file = session.folder / _REFERENCE_FILE
            np.save(file, rows.reference)
            point(store, key, store.publish("encoding", {_REFERENCE_FILE: file}, {}))


def run(job: TrainJob, session: Session) -> Stored | None:
    store = open_store(job.store)
    loop, inputs, trained = set_up(job, store, session)
    result = None
    try:
        result = train_and_publish(loop, inputs, trained, store)
    finally:
        loop.trackers.finish(result.id if isinstance(result, Trained) else None)
    return result


def train_and_publish(loop: Loop, inputs: Inputs, trained: int, store: Store) -> Stored | None:
    job = loop.job
    session = loop.session
    accelerator = loop.accelerator
    layout = loop.strategy.layout
    loop.model.enable_packing(loop.strategy, [loop.train, *loop.validation.values()], session)
    if loop.model.needs_reference:
        attach_references(loop, inputs, store)
    resumed = loop.checkpointer.resume()
    training = Training(
        steps=loop.schedule.steps,
        world_size=accelerator.num_processes,
        device=accelerator.device.type,
        device_name=ranks.device_name(accelerator.device),
        nodes=job.hardware.nodes,
        emulated=job.hardware.emulated,
        seconds=0,
        resumed_from_step=resumed,
        max_length=loop.model.max_length,
        padding_free=not loop.model.padded,
        trained_parameters=trained,
        set_aside_rows=len(loop.set_aside) or None,
        estimated_memory_mib=layout.memory.total_mib if layout.memory else None,
        **layout.model_dump(include={"strategy", "precision", "offload", "gradient_checkpointing"}),
    )
    session.note(f"Training for {counted(training.steps, 'step')} on {training.hardware}.")
    session.note(f"{trained:,} parameters are trained: {layout}.")
    if training.device == "cpu" and training.world_size > 1:
        session.note(f"Threads and processors of each rank: {ranks.describe_cores()}.")
    if loop.schedule.warmup_steps > training.steps:
        session.warn("warmup_steps is more than the number of steps, so lr is never reached.")
    session.defer_signals()
    loop.run()
    if job.pause_at:
        _pause(loop, job.pause_at, store)
        return None
    training = training.model_copy(update={"steps": loop.state.done, "kept_step": _take_best_step(loop)})
    if skipped := loop.require_trained(training.kept_step or training.steps):
        session.note(f"Skipped for a gradient that was not finite: {counted(skipped, 'step')}.")
        training = training.model_copy(update={"skipped_steps": skipped})
    if len(loop.set_aside) and job.recipe.calibrate is not False:
        loop.model.calibrate(loop.strategy, loop.train, loop.set_aside, session)
    if job.fold is not None:
        return publish_fold(loop, inputs, store)
    if job.recipe.target_accuracy:
        loop.model.min_confidence = find_threshold(loop, job.recipe.target_accuracy, store)
    measured = {"seconds": round(loop.state.position.seconds, 3), "peak_memory_mib": ranks.peak_memory_mib(accelerator)}
    measured["gradient_checkpointing"] = any(gather_object([loop.strategy.layout.gradient_checkpointing]))
    if loop.strategy.sharded:
        weights = {name: value.to("cpu", copy=True) for name, value in loop.state.tensors() if not session.rank}
        loop.model = loop.model if session.rank else inputs.files.rebuilt(loop.model, job.recipe, weights)
    if not accelerator.is_main_process:
        return None

    training = training.model_copy(update=measured)
    artifact = _publish(job, loop, training, store)
    point(store, job.key, artifact, job.run_id)
    loop.checkpointer.checkpoints.clear()
    return Trained(path=artifact.path, id=artifact.id, training=training)


def _pause(loop: Loop, share: float, store: Store) -> None:
    """These scores stay out of the history, so a model that was paused is the same as one that was not."""
    record = PauseRecord(step=loop.state.done, figures=loop.score(next(iter(loop.validation.values()))))
    if loop.accelerator.is_main_process:
        store.write_record(pause_path(loop.job.key, share), record.model_dump())
        Checkpoints(store, pause_key(loop.job.key, share)).clear()


def _take_best_step(loop: Loop) -> int | None:
    best = loop.state.position.best_step
    done = loop.state.done
    reason = loop.reason_to_stop
    if done < loop.schedule.steps:
        loop.session.note(f"Stopped early after step {done}, since {reason}.")
    if best and best != done and not loop.checkpointer.go_back_to(best):
        loop.session.caveat("keep", f"The checkpoint of the best step, {best}, is lost, so the last step is stored.")
        return done
    if best:
        loop.session.note(
            f"Keeping step {best} of {done}, which did best on the {len(loop.set_aside):,} set-aside rows."
        )
    return best


def _publish(job: TrainJob, loop: Loop, training: Training, store: Store) -> Artifact:
    folder = loop.session.folder / "export"
    loop.model.export(folder, job.model)
    origin = {"dataset": job.dataset.id, "task": job.dataset.info.task, "base_model": job.model.version}
    # This file is part of the id, so it holds what made the weights and nothing about when or how fast.
    varying = {"seconds", "resumed_from_step", "estimated_memory_mib", "peak_memory_mib"}
    made_by = training.model_dump(exclude=varying, exclude_none=True)
    history = loop.state.position.model_dump(include={"steps", "epochs"})
    (folder / TRAINING_FILE).write_text(
        json.dumps(
            origin | job.extras.identity | {"recipe": job.recipe.recorded(), "training": made_by, "history": history}
        )
    )
    packages = {name: version(name) for name in ("torch", "transformers", "accelerate", "peft") if find_spec(name)}
    base = None
    if job.recipe.lora_rank or parts_of(job.dataset.info.task).scored_beside_base:
        base = job.model.model_copy(update={"base": None, "folder": None if job.model.artifact else job.model.folder})
    details = ModelDetails(
        **origin,
        recipe=job.recipe.model_dump(),
        base_model_name=job.model.name,
        training=training,
        packages=packages | {"prefect-finetune": __version__},
        flow_run=job.flow_run,
        caveats=loop.session.caveats,
        texts=len(job.dataset.info.text_columns),
        base=base,
        min_confidence=loop.model.min_confidence,
        replay=job.extras.replay.dataset.id if job.extras.replay else None,
        extras=job.extras.artifacts,
    )
    return store.publish("model", files_in(folder), details)
