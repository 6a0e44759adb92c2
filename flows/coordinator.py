"""The coordinator's part: choosing a run's target, and seeing its work done there unless it is cached."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from prefect.runtime import flow_run

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.models import pin_model, stored_model
from prefect_finetune.flows.confirm import require_confirmation
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.gate import choose_metric, describe_leak, holder_of
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.planning.estimates import record_timing
from prefect_finetune.planning.plan import require_feasible
from prefect_finetune.remote.run import Run
from prefect_finetune.remote.supervise import end_orphan, supervise
from prefect_finetune.report.plan import describe_quote, publish_plan
from prefect_finetune.report.progress import log
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.parameters import (
    Checkpointing,
    Compute,
    Delivery,
    ModelChoice,
    Outcome,
    Promotion,
    Sharding,
    Tracking,
)
from prefect_finetune.spec.plans import Plan, is_done
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.store.tags import read_tag
from prefect_finetune.targets.base import Target
from prefect_finetune.targets.saved import choose_target
from prefect_finetune.tasks.lineage import record_lineage
from prefect_finetune.tasks.own_metrics import own_metrics, try_metrics
from prefect_finetune.tasks.stage import merge, stage
from prefect_finetune.work import ModelWork, Results, ScoredWork, Train, Work

M = TypeVar("M", bound=ModelWork)
S = TypeVar("S", bound=ScoredWork)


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
        log("This is a rehearsal: each GPU is emulated by a CPU process.", logging.WARNING)
    return target, execution


def pin(parameters: Group, store: FinetuneStore) -> ModelSource:
    model = pin_model(parameters.part(ModelChoice), store.opened, current_settings().base_folder, hub_token())
    log(f"Model: {model.name}" + (f" at commit {model.version[:12]}." if model.kind == "hub" else "."))
    return model


def with_holder(work: S, parameters: Group, store: FinetuneStore) -> S:
    """Add the model that a promotion must beat. Refuse a metric that fails, or a promotion that cannot be decided."""
    rules, info = parameters.part(Promotion), work.dataset.info
    try_metrics(work, own := own_metrics(parameters, store.opened), store.opened)
    if not rules.promote:
        return work
    kind_of(info.task).require_metric(
        choose_metric("promote_metric", rules.promote_metric, info, own), work.scoring, info
    )
    holder = holder_of(store.opened, rules.promote, read_tag(store.opened, rules.promote), info)
    if holder and isinstance(work, Train):  # now, while it costs nothing to stop
        dataset = store.opened.load(f"datasets/{work.dataset.id}")
        if (rows := rows_trained_on(store.opened, holder, dataset, str(info.decision_split))) != set():
            log(f"The {describe_leak('current model', rows, info)}, so the gate may make no decision.", logging.WARNING)
    return work.model_copy(update={"holder": stored_model(holder, work.model.trust_remote_code) if holder else None})


def approve(run: Run[Work], plan: Plan) -> None:
    """Show what the first machine will cost, and wait for a yes if the run asks for one."""
    if run.shows_offers:
        log(" ".join([f"Plan: {describe_quote(plan.offers[0])}.", *plan.notes]))
    if run.budget.confirm:
        require_confirmation(plan)


def on_target(run: Run[M], plan: Plan, do: Callable[[M, FinetuneStore], Results]) -> Results:
    """Have `do` called on the run's target, with retries. Work that is all cached needs no machine."""
    work, store = run.work, run.store.opened
    publish_plan(plan, with_offers=run.shows_offers or run.budget.confirm)
    require_feasible(plan)
    for found in [*plan.checks, *plan.findings]:
        if found.status == "warning":
            log(found.message, logging.WARNING)
    if work.execution.tracking.track and plan.cached.get("model"):
        log("track: the model is cached, so there is no training to log. refresh=true trains again.", logging.WARNING)

    if not plan.has_work:
        results = _from_cache(run, do)
    else:
        approve(run, plan)
        results = _on_work_pool(run, plan, do) if run.target.is_remote else supervise(run, plan, do)
    if isinstance(work, Train) and results.model and plan.workload and run.attempts:
        offer = run.attempts[-1].offer
        record_timing(store, work, run.target.owner(offer).name, offer, results.model, plan.workload)
    return record_lineage(work, plan, results, run.spend, store) if run.is_recorded else results


def _from_cache(run: Run[M], do: Callable[[M, FinetuneStore], Results]) -> Results:
    if run.target.is_remote:
        log(f"Everything is cached, so no machine starts on {run.target.name}.")
    return do(run.work, run.store)


def _on_work_pool(run: Run[M], plan: Plan, do: Callable[[M, FinetuneStore], Results]) -> Results:
    work, store = run.work, run.store
    # Waiting here costs nothing, whereas a second job would wait for the key on a rented machine.
    waiting = "Another run has a job for the same work, so this one waits for it."
    with store.opened.backend.lock(f"job-{work.own_key.digest}", lambda: log(waiting)):
        end_orphan(work, store)
        if is_done(hits := work.cache_hits(store.opened)):
            return _from_cache(run, do)
        if isinstance(work, Train) and work.model.adapter and not hits["model"]:
            merge(work.model, store)  # here, where no GPU waits for it. The job then finds it in the store
        if not hits.get("model"):
            work = work.model_copy(update={"model": stage(work.model, store)})
        return supervise(replace(run, work=work), plan, do)
