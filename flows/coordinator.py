"""Deciding where an order is carried out, and whether it needs a machine at all."""

import logging

from prefect.runtime import flow_run

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.targets import RemoteTarget, Target, choose_target
from prefect_finetune.data.models import pin_model, stored_model
from prefect_finetune.errors import InputError
from prefect_finetune.flows.job import work
from prefect_finetune.keys import evaluate_key, finetune_key
from prefect_finetune.launch import local_gpus
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.orders import Execution, Order, Results
from prefect_finetune.spec.parameters import Checkpointing, Compute, ModelChoice, Outcome
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.tasks.cache import find
from prefect_finetune.tasks.dispatch import dispatch
from prefect_finetune.tasks.monitor import say
from prefect_finetune.tasks.prepare import check, stage


def place(parameters: Group) -> tuple[Target, Execution]:
    """The run's target, and its compute settings with the GPU count settled."""
    compute = parameters.part(Compute)
    target = choose_target(compute)
    if compute.gpus is None:
        offered = 0 if compute.processes > 1 else 1 if isinstance(target, RemoteTarget) else local_gpus()
        gpus = offered if target.max_gpus is None else min(offered, target.max_gpus)
        compute = compute.model_copy(update={"gpus": gpus})
    execution = Execution(
        compute=compute,
        checkpointing=parameters.part(Checkpointing),
        refresh=parameters.part(Outcome).refresh,
        emulate_gpus=current_settings().emulate_gpus,
        flow_run=flow_run.name,
    )
    if execution.rehearsal:
        say("This is a rehearsal: each GPU is emulated by a CPU process.", logging.WARNING)
    return target, execution


def pin(parameters: Group, store: FinetuneStore) -> ModelSource:
    model = pin_model(parameters.part(ModelChoice), store.opened, current_settings().base_folder, hub_token())
    say(f"Model: {model.name}" + (f" at commit {model.version[:12]}." if model.kind == "hub" else "."))
    return model


def carry_out(order: Order, target: Target, store: FinetuneStore) -> Results:
    _require_splits(order)
    trained, scored = _already_done(order, store)
    if not scored:
        target.require_fit(order.execution.compute)
    if not isinstance(target, RemoteTarget):
        return work(order, store)
    if scored:
        say(f"Everything is cached, so no machine starts on {target.name}.")
        return work(order, store)
    target.require_reachable(store)
    if not trained:
        check(order, store)
        order = order.model_copy(update={"model": stage(order.model, store)})
    return dispatch(order, target, store)


def _require_splits(order: Order) -> None:
    info = order.dataset.info
    if order.recipe and "train" not in info.splits:
        raise InputError(f"data: there is no train split, only {', '.join(info.splits)}. Add one.")
    if not info.held_out:
        raise InputError("data: there is only a train split, so nothing to score. Add a validation split.")


def _already_done(order: Order, store: FinetuneStore) -> tuple[bool, bool]:
    """Whether the store has the order's trained model, and whether it has its scores."""
    execution, model = order.execution, order.model
    if order.recipe:
        key = finetune_key(order.dataset.id, model, order.recipe)
        if not (trained := find(store.opened, key, execution.refresh, execution.rehearsal).artifact):
            return False, False
        model = stored_model(trained, model.trust_remote_code)
    key = evaluate_key(order.dataset.id, model, order.scoring)
    return bool(order.recipe), bool(find(store.opened, key, execution.refresh, execution.rehearsal).artifact)
