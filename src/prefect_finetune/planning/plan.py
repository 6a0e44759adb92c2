"""The plan of a run: what is cached, which machines fit, and what they would cost."""

from collections.abc import Callable, Iterator

from prefect_finetune.data.audit import concern, trained_rows_finding
from prefect_finetune.errors import InputError, TargetError, about
from prefect_finetune.formatting import counted
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.rows import training_sets
from prefect_finetune.planning.disk import fetch_seconds, require_disk, save_seconds, transfer_mib
from prefect_finetune.planning.estimates import estimate, read_timings
from prefect_finetune.planning.layout import choose_layout, require_possible
from prefect_finetune.planning.memory import Demand, Machine
from prefect_finetune.planning.offers import cheapest_first, machine_of, offer_notes, quote, rejection_reason
from prefect_finetune.run import AnyRun, ModelRun, Run
from prefect_finetune.spec.compute import Sharding
from prefect_finetune.spec.fields import seconds_in
from prefect_finetune.spec.folds import FOLDS
from prefect_finetune.spec.jobs import DataJob, PredictJob, SelfTestJob, TrainJob
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.plans import Finding, Layout, Offer, Plan, Quote, describe_rejected
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.checkpoints import Checkpoints

_SELF_TEST_SECONDS = 120


def _empty_plan(run: AnyRun) -> Plan:
    compute = run.execution.compute
    return Plan(target=run.target.name, gpus=compute.gpus or 0, nodes=compute.nodes, cached=run.cache_hits())


def _with_offers(plan: Plan, run: AnyRun, offers: list[Offer], quote_for: Callable[[Offer], Quote]) -> Plan:
    """Return the plan with the offers that fit, cheapest first, and why the others will not do."""
    compute = run.execution.compute
    budget = run.budget
    quotes = []
    rejected = {}
    for offer in (each.model_copy(update={"nodes": compute.nodes}) for each in offers):
        try:
            if reason := rejection_reason(offer, compute, budget):
                raise InputError(reason)
            quotes.append(quote_for(offer))
        except InputError as error:
            rejected[offer.name] = str(error).removesuffix(".")
    quotes = cheapest_first(quotes)
    longest = seconds_in(budget.max_duration) if budget.max_duration else None
    notes = offer_notes(quotes[0], compute, budget, longest) if quotes else []
    memory = quotes[0].layout.memory if quotes and quotes[0].layout else None
    return plan.model_copy(update={"offers": quotes, "rejected": rejected, "notes": notes, "memory": memory})


def plan_self_test(run: Run[SelfTestJob]) -> Plan:
    def quote_for(offer: Offer) -> Quote:
        return quote(offer, offer.start_seconds + _SELF_TEST_SECONDS, "the test's aim")

    offers, findings = run.target.survey(run.execution, run.store)
    return _with_offers(_empty_plan(run).model_copy(update={"findings": findings}), run, offers, quote_for)


def make_plan(run: ModelRun, measure: Callable[[ModelRun], Workload]) -> Plan:
    """`measure` builds the model without weights, and raises what would fail the job."""
    job = run.job
    execution = run.execution
    store = run.store.opened
    dataset = store.load(f"datasets/{job.dataset.id}")
    plan = _empty_plan(run).model_copy(update={"checks": list(_row_findings(job, dataset, store))})
    if not plan.has_work or any(found.status == "failed" for found in plan.checks):
        return plan

    offers, findings = run.target.survey(execution, run.store)
    folds = [fold.job for fold in run.folds() if not fold.cached()]
    recipe = job.recipe if isinstance(job, TrainJob) and (folds or not plan.cached["model"]) else None
    if recipe:
        is_quantized = recipe.quantize != "none"
        require_possible(execution.sharding, execution.compute.ranks, is_quantized, run.target.has_deepspeed)
    workload = measure(run)
    if run.holder and not plan.cached["holder"]:
        _check_holder(run.scoring_of_holder(run.holder), measure)
    if run.guard and not plan.cached["guard"]:
        with about("guard_data"):
            measure(run.scoring_of_guard(job.model))
    checks = [*plan.checks, *_model_findings(job, workload, is_trained=bool(recipe))]

    done = Checkpoints(store, run.own_key).newest_step()
    rows = workload.rows(job.dataset.info, "train") if recipe else 0
    steps = max(0, recipe.planned_steps(rows) - done) if recipe and not plan.cached["model"] else 0
    steps += sum(fold.recipe.planned_steps(rows - rows // FOLDS) for fold in folds)
    is_fp32 = job.model.origin == "stored" and (recipe or not job.model.adapter)  # training merges an adapter first
    demand = Demand(workload, recipe, file_width=4 if is_fp32 else 2)
    dataset_bytes = sum(file.size for file in dataset.manifest.files.values())
    transfer = transfer_mib(demand, dataset_bytes, execution.compute.nodes, resumes=bool(done))
    timings = read_timings(store)

    def quote_for(offer: Offer) -> Quote:
        owner = run.target.owner(offer)
        layout = _layout(run, workload, recipe, machine_of(offer, execution, owner.has_deepspeed))
        seconds, basis = estimate(run, workload, steps, owner.name, offer, timings)
        if seconds is not None:
            seconds += fetch_seconds(transfer, offer)
        disk = {"disk_needed_mib": require_disk(demand, offer), "save_seconds": save_seconds(demand, offer)}
        return quote(offer, seconds, basis, layout=layout, transfer_mib=transfer, **disk)

    resumes = "resumes_from_row" if isinstance(job, PredictJob) else "resumes_from_step"
    known = {"steps": steps, "workload": workload, "checks": checks, "findings": findings, resumes: done or None}
    return _with_offers(plan.model_copy(update=known), run, offers, quote_for)


def _row_findings(job: DataJob, dataset: Artifact, store: Store) -> Iterator[Finding]:
    """Those that need no model built, and so are made for cached work too."""
    info = job.dataset.info
    kind = kind_of(info.task)
    audit = dataset.as_dataset.audit
    if isinstance(job, TrainJob) and audit:
        yield from kind.data_findings(audit, info)
        yield from _recipe_findings(job)
    if not (isinstance(job, PredictJob) or kind.is_benchmark(info)):
        yield trained_rows_finding(job.dataset.left_out)
        if not all(store.peek(f"datasets/{each}") for each in training_sets(store, [job.model])):
            yield concern("lost training data", "The model's training data is gone, so it may know the scored rows.")


def _model_findings(job: DataJob, workload: Workload, is_trained: bool) -> Iterator[Finding]:
    yield from kind_of(job.dataset.info.task).length_findings(workload, job.dataset.info)
    yield concern("model", f"{job.model.name} can be read and built: {workload.parameters:,} parameters.", warn=False)
    for check, message in workload.concerns.items():
        yield concern(check, message)
    cause = workload.untraced_because
    if is_trained and cause:
        rough = f"A step could not be traced without weights ({cause}), so the memory estimate is a rough one."
        yield concern("memory", rough)


def _recipe_findings(job: TrainJob) -> Iterator[Finding]:
    recipe = job.recipe
    info = job.dataset.info
    kind = kind_of(info.task)
    steps = recipe.planned_steps(info.splits["train"].rows)
    fewest = kind.fewest_steps(recipe, info)
    if steps < fewest and job.model.origin != "stored":  # which has learned the most of it already
        problem = (
            f"{counted(steps, 'step')} at lr={recipe.lr:g} may be too few to learn; this data needs about {fewest:,}."
        )
        yield concern("too few steps", problem, remedy=kind.remedy_for_few_steps(recipe))
    if recipe.lora_rank and recipe.lr <= kind.full_lr:
        problem = f"lr={recipe.lr:g} is a rate for training all weights, and LoRA usually needs ten times that."
        yield concern("rate for LoRA", problem, remedy="Raise lr.")


def _check_holder(run: ModelRun, measure: Callable[[ModelRun], Workload]) -> None:
    try:
        measure(run)
    except InputError as error:
        raise InputError(
            f"promote: the tag's current model cannot be scored on these rows ({str(error).rstrip('.')}). "
            "To replace it without a comparison, train with tag in place of promote."
        ) from None


def _layout(run: ModelRun, workload: Workload, recipe: Recipe | None, machine: Machine) -> Layout:
    """Return the layout of the first job. `recipe` is of the training that is left, whose scoring must fit too."""
    tokens = run.execution.compute.micro_batch_tokens
    quantized = (recipe or run.job.model).quantize != "none"
    running = Demand(workload, None, run.inference.precision, quantized)
    if not recipe:
        return choose_layout(running, machine, Sharding(), tokens)
    layout = choose_layout(Demand(workload, recipe, quantized=quantized), machine, run.execution.sharding, tokens)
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
