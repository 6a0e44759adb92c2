"""Deciding where an order is carried out, and whether it needs a machine at all."""

import logging
from dataclasses import dataclass, field

from prefect.runtime import flow_run

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.blocks.choice import choose_target
from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.targets import RemoteTarget, Target
from prefect_finetune.data.models import pin_model
from prefect_finetune.data.outputs import Destination
from prefect_finetune.errors import InputError
from prefect_finetune.flows.job import work
from prefect_finetune.keys import work_key
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.orders import Execution, Order, Results
from prefect_finetune.spec.parameters import (
    Budget,
    Checkpointing,
    Compute,
    Delivery,
    ModelChoice,
    Outcome,
    Sharding,
    Tracking,
)
from prefect_finetune.spec.plans import Attempt, Plan, Spend, is_done
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.targets.estimates import record_timing
from prefect_finetune.targets.ledger import Ledger
from prefect_finetune.tasks.confirm import require_yes
from prefect_finetune.tasks.monitor import say
from prefect_finetune.tasks.plan import cache_hits, make_plan, publish_plan, require_feasible
from prefect_finetune.tasks.plan_summary import describe_quote
from prefect_finetune.tasks.prepare import stage
from prefect_finetune.tasks.report import note_lineage
from prefect_finetune.tasks.supervise import end_orphan, supervise


@dataclass(frozen=True)
class Request:
    order: Order
    parameters: Group
    target: Target
    output: Destination | None = None
    attempts: list[Attempt] = field(default_factory=list)
    """Filled in as they are made. All of a run's orders share its caps."""

    def __post_init__(self) -> None:
        info = self.order.dataset.info
        if self.order.recipe and "train" not in info.splits:
            raise InputError(f"data: there is no train split, only {', '.join(info.splits)}. Add one.")

    @property
    def budget(self) -> Budget:
        return self.parameters.part(Budget)

    @property
    def spend(self) -> Spend:
        return Ledger(self.order, self.budget, [], attempts=self.attempts).spend


def fulfil(request: Request, store: FinetuneStore) -> Results:
    order, budget, target = request.order, request.budget, request.target
    shown = isinstance(target, RemoteTarget) or budget.confirm
    plan = make_plan(order, budget, target, store)
    publish_plan(plan, with_offers=shown)
    require_feasible(plan)
    for found in plan.checks:
        if found.status == "warning":
            say(found.message, logging.WARNING)
    if order.execution.tracking.track and plan.cached.get("model"):
        say("track: the model is cached, so there is no training to log. refresh=true trains again.", logging.WARNING)
    results = _on_a_machine(request, plan, store, shown) if plan.has_work else _from_the_cache(order, target, store)
    note_lineage(order, results, request.spend, store)
    return results


def _on_a_machine(request: Request, plan: Plan, store: FinetuneStore, shown: bool) -> Results:
    order, budget, target = request.order, request.budget, request.target
    ledger = Ledger(order, budget, plan.offers, attempts=request.attempts)
    ledger.first_step = plan.resumes_from_step or plan.resumes_from_row or 0
    ledger.longest_row = plan.workload.longest_row if plan.workload else 0
    if shown:
        say(" ".join([f"Plan: {describe_quote(plan.offers[0])}.", *plan.notes]))
    if budget.confirm:
        require_yes(plan)
    if isinstance(target, RemoteTarget):
        ledger.capacity_seconds = target.capacity_seconds
        results = _remotely(order, target, store, ledger)
    else:
        results = supervise(order, target, store, ledger, work)
    if results.model and plan.workload and ledger.attempts:
        record_timing(store.opened, order, target.name, ledger.attempts[-1].offer, results.model, plan.workload)
    return results


def _from_the_cache(order: Order, target: Target, store: FinetuneStore) -> Results:
    if isinstance(target, RemoteTarget):
        say(f"Everything is cached, so no machine starts on {target.name}.")
    return work(order, store)


def _remotely(order: Order, target: RemoteTarget, store: FinetuneStore, ledger: Ledger) -> Results:
    # Waiting here costs nothing, whereas a second job would wait for the key on a rented machine.
    waiting = "Another run has a job for the same work, so this one waits for it."
    with store.opened.backend.lock(f"job-{work_key(order).digest}", lambda: say(waiting)):
        end_orphan(order, store)
        if is_done(hits := cache_hits(order, store)):
            return _from_the_cache(order, target, store)
        if not hits.get("model"):
            order = order.model_copy(update={"model": stage(order.model, store)})
        return supervise(order, target, store, ledger, work)


def place(parameters: Group) -> tuple[Target, Execution]:
    """The run's target, and its compute settings with the GPU count settled."""
    compute = parameters.part(Compute)
    target = choose_target(compute)
    if compute.gpus is None:
        offered = 0 if compute.processes > 1 else target.default_gpus
        gpus = offered if target.max_gpus is None else min(offered, target.max_gpus)
        compute = compute.model_copy(update={"gpus": max(gpus, bool(compute.gpu_type))})
    execution = Execution(
        compute=compute,
        checkpointing=parameters.part(Checkpointing),
        sharding=parameters.part(Sharding),
        tracking=parameters.part(Tracking),
        shard_rows=parameters.part(Delivery).shard_rows,
        refresh=parameters.part(Outcome).refresh,
        emulate_gpus=current_settings().emulate_gpus,
        flow_run=flow_run.name,
        run_id=flow_run.id,
    )
    if execution.rehearsal:
        say("This is a rehearsal: each GPU is emulated by a CPU process.", logging.WARNING)
    return target, execution


def pin(parameters: Group, store: FinetuneStore) -> ModelSource:
    model = pin_model(parameters.part(ModelChoice), store.opened, current_settings().base_folder, hub_token())
    say(f"Model: {model.name}" + (f" at commit {model.version[:12]}." if model.kind == "hub" else "."))
    return model
