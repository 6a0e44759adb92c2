"""`finetune/auto`: choose the kind, the base model and the recipe from the data, and then run the usual pipeline."""

from dataclasses import replace

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.coordinator.form_flow import planned_flow
from prefect_finetune.coordinator.preparing import Placed, pin, place, profile_of, require_train_split, training_run
from prefect_finetune.errors import InputError
from prefect_finetune.flows.finetune import finetune
from prefect_finetune.formatting import counted, run_command, show_value
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.sizing import Allowance, Card
from prefect_finetune.lineage.folds import is_split_by_time
from prefect_finetune.planning.estimates import assumed_speed
from prefect_finetune.planning.offers import rejection_reason
from prefect_finetune.report.progress import log
from prefect_finetune.run import Run
from prefect_finetune.spec.compute import Budget
from prefect_finetune.spec.folds import FOLDS, is_too_small_to_decide
from prefect_finetune.spec.forms import AutoParameters
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.parameters import Certainty, Prompting, Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.records import Advice, Choice
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import download
from prefect_finetune.tasks.check import size_of

_FEWEST_ROWS_TO_FOLD = 25


def prepare(p: AutoParameters, store: FinetuneStore) -> Run[TrainJob]:
    require_tag_for(store.opened, p.tag, "model")
    placed = place(p)
    given = pin(p, store) if p.model else None
    dataset = download(p.part(DataSource), p.part(Sampling), store, models=[given] if given else [])
    require_train_split(dataset.info)
    kind = kind_of(dataset.info.task)
    budget = p.part(Budget)
    allowance = Allowance.of(budget, _cheapest_card(placed, budget, store))
    certainty = p.part(Certainty).model_dump(exclude_none=True)
    if certainty and not issubclass(kind.form, Certainty):
        raise InputError(f"{min(certainty)}: it applies to classes, and the data holds {kind.holds}. Leave it out.")
    folding: list[Choice] = _folding(p, dataset, store) if issubclass(kind.form, Certainty) else []
    if folding or p.cross_validate:
        allowance = replace(allowance, seconds=allowance.seconds / (FOLDS + 1))
    size = size_of(given, dataset, Prompting(), store) if given else None
    choices = kind.advise(profile_of(dataset, store), allowance, size) + folding

    asked = p.model_dump(exclude_defaults=True, exclude={"preset"})
    values = {name: value for name, value in asked.items() if name in kind.form.model_fields}
    values |= {choice.name: choice.value for choice in choices}
    choices.insert(0, Choice(name="deployment", value=f"finetune/{kind.task}", reason=f"The data holds {kind.holds}."))
    advice = Advice(choices=choices, command=run_command(kind.task, values))
    for choice in choices:
        log(f"Chose {choice.name}={show_value(choice.value)}. {choice.reason}")
    log(f"The same run, spelled out: {advice.command}")
    chosen = kind.form.parse(values)
    return replace(training_run(chosen, dataset, given or pin(chosen, store), placed, store), advice=advice)


def _folding(p: AutoParameters, dataset: DatasetRef, store: FinetuneStore) -> list[Choice]:
    """Rows that the user has set apart, or the newest ones, are what a score is meant to be about."""
    info = dataset.info
    is_ours = dataset.was_split and not is_split_by_time(store.opened, dataset)
    if p.cross_validate is not None or not (info.labels and is_ours and is_too_small_to_decide(info)):
        return []
    if info.splits["train"].rows < _FEWEST_ROWS_TO_FOLD or p.group_column or p.max_eval_rows:
        return []
    held_out = counted(info.splits["validation"].rows, "held-out row")
    reason = f"{held_out} for {len(info.labels):,} classes cannot tell one model from another."
    return [Choice(name="cross_validate", value=True, reason=reason)]


def _cheapest_card(placed: Placed, budget: Budget, store: FinetuneStore) -> Card | None:
    """Return the GPU of the cheapest machine that the run may have."""
    compute = placed.execution.compute
    if not compute.gpus:
        return None
    offers, _ = placed.target.survey(placed.execution, store)
    allowed = [offer for offer in offers if not rejection_reason(offer, compute, budget)]
    usual = Card()
    if not allowed:
        return usual
    cheapest = min(allowed, key=lambda offer: offer.price or 0)
    return Card(
        name=cheapest.gpu or usual.name,
        memory_mib=cheapest.gpu_memory_mib or usual.memory_mib,
        flops=assumed_speed(cheapest, 1) or usual.flops,
    )


auto = planned_flow("finetune/auto", AutoParameters, prepare, finetune)
