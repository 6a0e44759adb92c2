"""The plan of a run: what is cached, which machines fit, and what they would cost."""

from collections.abc import Callable, Iterator
from typing import Any

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.audit import concern, trained_rows_finding
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.formatting import counted
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.rows import training_sets
from prefect_finetune.planning.disk import require_disk, save_seconds, transfer_mib
from prefect_finetune.planning.estimates import estimate, read_timings
from prefect_finetune.planning.layout import choose_layout, require_possible
from prefect_finetune.planning.memory import Demand, Machine
from prefect_finetune.planning.offers import cheapest_first, machine_of, offer_notes, quote, rejection_reason
from prefect_finetune.spec.fields import seconds_in
from prefect_finetune.spec.parameters import Budget, Compute, Recipe, Sharding
from prefect_finetune.spec.plans import Finding, Layout, Offer, Plan, Quote, describe_rejected
from prefect_finetune.spec.records import Audit
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.targets.base import Target
from prefect_finetune.work import Evaluate, ModelWork, Predict, ScoredWork, SelfTest, Train, Work

_SELF_TEST_SECONDS = 120


def _empty_plan(work: Work, target: Target, cached: dict[str, bool]) -> Plan:
    compute = work.execution.compute
    return Plan(target=target.name, gpus=compute.gpus or 0, nodes=compute.nodes, cached=cached)


def _ranked(
    offers: list[Offer], compute: Compute, budget: Budget, quote_for: Callable[[Offer], Quote]
) -> dict[str, Any]:
    """Return a plan's offers, cheapest first, and why the others will not do."""
    quotes, rejected = [], {}
    for offer in (each.model_copy(update={"nodes": compute.nodes}) for each in offers):
        try:
            if reason := rejection_reason(offer, compute, budget):
                raise InputError(reason)
            quotes.append(quote_for(offer))
        except InputError as error:
            rejected[offer.name] = str(error).removesuffix(".")
    quotes, longest = cheapest_first(quotes), seconds_in(budget.max_duration) if budget.max_duration else None
    notes = offer_notes(quotes[0], compute, budget, longest) if quotes else []
    memory = quotes[0].layout.memory if quotes and quotes[0].layout else None
    return {"offers": quotes, "rejected": rejected, "notes": notes, "memory": memory}


def plan_self_test(work: SelfTest, budget: Budget, target: Target, store: FinetuneStore) -> Plan:
    def quote_for(offer: Offer) -> Quote:
        return quote(offer, offer.start_seconds + _SELF_TEST_SECONDS, "the test's aim")

    offers, findings = target.survey(work.execution, store)
    ranked = _ranked(offers, work.execution.compute, budget, quote_for)
    return _empty_plan(work, target, {}).model_copy(update=ranked | {"findings": findings})


def make_plan(
    work: ModelWork, budget: Budget, target: Target, store: FinetuneStore, measure: Callable[[ModelWork], Workload]
) -> Plan:
    """`measure` builds the model without weights, and raises what would fail the work."""
    plan = _empty_plan(work, target, work.cache_hits(store.opened))
    info, kind, execution = work.dataset.info, kind_of(work.dataset.info.task), work.execution
    dataset = store.opened.load(f"datasets/{work.dataset.id}")
    checks = list(_row_findings(work, dataset, store.opened))
    if not plan.has_work:
        return plan.model_copy(update={"checks": checks})
    recipe = work.recipe if isinstance(work, Train) and not plan.cached["model"] else None
    if any(found.status == "failed" for found in checks):
        return plan.model_copy(update={"checks": checks})

    offers, findings = target.survey(execution, store)
    if recipe:
        require_possible(execution.sharding, execution.compute.ranks, recipe.quantize != "none", target.has_deepspeed)
    workload = measure(work)
    if isinstance(work, ScoredWork) and work.holder and not plan.cached["holder"]:
        _check_holder(work.scoring_of(work.holder), measure)
    built = f"{work.model.name} can be read and built: {workload.parameters:,} parameters."
    checks += [*kind.length_findings(workload, info), concern("model", built, warn=False)]
    checks += (concern(*each) for each in workload.concerns.items())
    if recipe and (cause := workload.untraced_because):
        rough = f"A step could not be traced without weights ({cause}), so the memory estimate is a rough one."
        checks.append(concern("memory", rough))

    done, timings = Checkpoints(store.opened, work.own_key).newest_step(), read_timings(store.opened)
    steps = max(0, recipe.planned_steps(workload.rows(info, "train")) - done) if recipe else 0

    is_fp32 = work.model.kind == "stored" and (recipe or not work.model.adapter)  # training merges an adapter first
    demand = Demand(workload, recipe, file_width=4 if is_fp32 else 2)
    dataset_bytes = sum(file.size for file in dataset.manifest.files.values())
    transfer = transfer_mib(demand, dataset_bytes, execution.compute.nodes, resumes=bool(done))

    def quote_for(offer: Offer) -> Quote:
        owner = target.owner(offer)
        layout = _layout(work, workload, recipe, machine_of(offer, execution, owner.has_deepspeed))
        seconds, basis = estimate(work, workload, steps, owner.name, offer, timings)
        disk = {"disk_needed_mib": require_disk(demand, offer), "save_seconds": save_seconds(demand, offer)}
        return quote(offer, seconds, basis, layout=layout, transfer_mib=transfer, **disk)

    known: dict[str, Any] = {"steps": steps, "workload": workload, "checks": checks, "findings": findings}
    known["resumes_from_row" if isinstance(work, Predict) else "resumes_from_step"] = done or None
    return plan.model_copy(update=known | _ranked(offers, execution.compute, budget, quote_for))


def _row_findings(work: ModelWork, dataset: Artifact, store: Store) -> Iterator[Finding]:
    """Those that need no model built, and so are made for cached work too."""
    info, kind = work.dataset.info, kind_of(work.dataset.info.task)
    if isinstance(work, Train):
        yield from kind.data_findings(Audit.model_validate(dataset.details["audit"]), info)
        yield from _recipe_findings(work)
    if isinstance(work, ScoredWork) and not kind.is_benchmark(info):
        yield trained_rows_finding(work.dataset.left_out)
        if not all(store.peek(f"datasets/{each}") for each in training_sets(store, [work.model])):
            yield concern("lost training data", "The model's training data is gone, so it may know the scored rows.")


def _recipe_findings(work: Train) -> Iterator[Finding]:
    recipe, info, kind = work.recipe, work.dataset.info, kind_of(work.dataset.info.task)
    steps, fewest = recipe.planned_steps(info.splits["train"].rows), kind.fewest_steps(recipe, info)
    if steps < fewest and work.model.kind != "stored":  # which has learned the most of it already
        problem = (
            f"{counted(steps, 'step')} at lr={recipe.lr:g} may be too few to learn; this data needs about {fewest:,}."
        )
        yield concern("too few steps", problem, remedy="Raise epochs or lr.")
    if recipe.lora_rank and recipe.lr <= kind.full_lr:
        problem = f"lr={recipe.lr:g} is a rate for training all weights, and LoRA usually needs ten times that."
        yield concern("rate for LoRA", problem, remedy="Raise lr.")


def _check_holder(work: Evaluate, measure: Callable[[ModelWork], Workload]) -> None:
    try:
        measure(work)
    except InputError as error:
        raise InputError(
            f"promote: the tag's current model cannot be scored on these rows ({str(error).rstrip('.')}). "
            "To replace it without a comparison, use tag in place of promote."
        ) from None


def _layout(work: ModelWork, workload: Workload, recipe: Recipe | None, machine: Machine) -> Layout:
    """Return the layout of the first job. `recipe` is of the training that is left, whose scoring must fit too."""
    tokens, quantized = work.execution.compute.micro_batch_tokens, (recipe or work.model).quantize != "none"
    running = Demand(workload, None, work.inference.precision, quantized)
    if not recipe:
        return choose_layout(running, machine, Sharding(), tokens)
    layout = choose_layout(Demand(workload, recipe, quantized=quantized), machine, work.execution.sharding, tokens)
    choose_layout(running, machine, Sharding(), tokens)
    return layout


def require_feasible(plan: Plan) -> None:
    if failed := [f"data: {found.check}. {found.message}" for found in plan.checks if found.status == "failed"]:
        raise InputError(" ".join(failed))
    if plan.rejected and not plan.offers:
        reasons = ". ".join(describe_rejected(plan))
        raise InputError(f'No machine of the target "{plan.target}" fits this run. {reasons}.')
    if failed := [found.message for found in plan.findings if found.status == "failed"]:
        raise TargetError(" ".join(failed))
