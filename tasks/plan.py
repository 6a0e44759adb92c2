"""The plan of an order: what is cached, which machines fit, and what they would cost."""

from prefect.artifacts import create_markdown_artifact

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.blocks.targets import RemoteTarget, Target
from prefect_finetune.data.audit import data_findings, length_finding
from prefect_finetune.data.models import stored_model
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.keys import evaluate_key, finetune_key, work_key
from prefect_finetune.launch import local_hardware
from prefect_finetune.spec.fields import seconds_in
from prefect_finetune.spec.orders import Order
from prefect_finetune.spec.parameters import Budget
from prefect_finetune.spec.plans import Finding, Offer, Plan, Quote
from prefect_finetune.spec.references import Audit
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.targets.estimates import Timing, Work, estimate, read_timings
from prefect_finetune.targets.offers import cheapest_first, objection, remarks
from prefect_finetune.tasks.cache import find
from prefect_finetune.tasks.markdown import table
from prefect_finetune.tasks.prepare import check
from prefect_finetune.tasks.summary import plan_markdown


def cache_hits(order: Order, store: FinetuneStore) -> dict[str, bool]:
    hits, model = {"dataset": order.dataset.cached}, order.model
    if order.recipe:
        trained = find(store.opened, finetune_key(order.dataset.id, model, order.recipe), order.execution).artifact
        if not trained:
            return hits | {"model": False, "evaluation": False}
        hits["model"], model = True, stored_model(trained, model.trust_remote_code)
    scored = find(store.opened, evaluate_key(order.dataset.id, model, order.scoring), order.execution).artifact
    return hits | {"evaluation": bool(scored)}


def make_plan(order: Order, budget: Budget, target: Target, store: FinetuneStore) -> Plan:
    compute = order.execution.compute
    plan = Plan(target=target.name, gpus=compute.gpus or 0, cached=cache_hits(order, store))
    if not plan.has_work:
        return plan
    info, counts = order.dataset.info, store.opened.load(f"datasets/{order.dataset.id}").details["audit"]
    checks = list(data_findings(Audit.model_validate(counts), info)) if order.recipe else []
    if any(found.status == "failed" for found in checks):
        return plan.model_copy(update={"checks": checks})
    target.require_fit(compute)
    if not isinstance(target, RemoteTarget):
        local_hardware(compute, order.execution.emulate_gpus)
    plan = plan.model_copy(update={"findings": target.findings(store, thorough=False)})
    if plan.findings and plan.findings[0].check == "credentials" and plan.findings[0].status == "failed":
        raise TargetError(plan.findings[0].message)

    done = steps = 0
    if order.recipe and not plan.cached["model"]:
        done = Checkpoints(store.opened, work_key(order)).newest_step()
        steps = order.recipe.steps(order.dataset.info.splits["train"].rows) - done
    work = Work(order, check(order, store), steps)
    access = f"{order.model.name} can be read and built: {work.workload.parameters:,} parameters."
    checks.append(length_finding(work.workload.cut, info, work.workload.max_length))
    checks.append(Finding(check="model", status="ok", message=access))
    least = work.least_gpu_memory_mib if compute.gpus else None
    timings, quotes, rejected = read_timings(store.opened), [], {}
    for offer in target.offers(store):
        if reason := objection(offer, compute, budget, least or 0):
            rejected[offer.name] = reason
        else:
            quotes.append(_quote(offer, work, target.name, timings))
    quotes = cheapest_first(quotes)
    longest = seconds_in(budget.max_duration) if budget.max_duration else None
    notes = remarks(quotes[0], compute, budget, longest) if quotes else []
    known: dict[str, object] = {"steps": steps, "resumes_from_step": done or None, "least_gpu_memory_mib": least}
    known |= {"workload": work.workload, "checks": checks}
    return plan.model_copy(update=known | {"offers": quotes, "rejected": rejected, "notes": notes})


def _quote(offer: Offer, work: Work, target: str, timings: list[Timing]) -> Quote:
    seconds, basis = estimate(work, target, offer, timings)
    dollars = None if seconds is None else offer.dollars(seconds + offer.idle_seconds)
    return Quote(
        **dict(offer),
        estimated_seconds=seconds and round(seconds),
        estimated_dollars=dollars and round(dollars, 4),
        basis=basis,
    )


def publish_plan(plan: Plan, with_offers: bool) -> None:
    if plan.checks:
        rows = [found.model_dump() for found in plan.checks]
        create_markdown_artifact(table(rows), key="checks", description="Checks of the data and the model")
    if with_offers:
        create_markdown_artifact(plan_markdown(plan), key="plan", description="Made before any machine started")


def require_feasible(plan: Plan) -> None:
    if failed := [f"data: {found.check}. {found.message}" for found in plan.checks if found.status == "failed"]:
        raise InputError(" ".join(failed))
    if plan.has_work and not plan.offers:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in plan.rejected.items())
        raise InputError(f'No machine of the target "{plan.target}" fits this run. {reasons}.')
    if failed := [found.message for found in plan.findings if found.status == "failed"]:
        raise TargetError(" ".join(failed))
