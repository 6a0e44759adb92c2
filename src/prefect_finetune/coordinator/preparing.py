"""From a flow's parameters to its run: the target, the pinned model, the recipe, and the model to beat."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from prefect.runtime import flow_run

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.coordinator.extras import guard_rows, pin_extras
from prefect_finetune.data.models import pin_model, stored_model
from prefect_finetune.data.profile import Profile, profile
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import show_values
from prefect_finetune.keys import evaluate_key, finetune_key
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.folds import cross_validated_rows, is_split_by_time
from prefect_finetune.lineage.gate import choose_metric, describe_leak, holder_of
from prefect_finetune.lineage.labels import label_changes
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.report.progress import log
from prefect_finetune.run import Run
from prefect_finetune.scores.abstention import COVERAGE, fewest_rows
from prefect_finetune.settings import current_settings
from prefect_finetune.sources import kind_of_model
from prefect_finetune.spec.compute import Checkpointing, Compute, Sharding
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.forms import EvaluateParameters, FinetuneParameters, SizedParameters
from prefect_finetune.spec.jobs import EvaluateJob, Execution, TrainJob
from prefect_finetune.spec.outcome import Outcome, Promotion, Tracking
from prefect_finetune.spec.parameters import Answering, ModelChoice, Prompting, Recipe, Scoring
from prefect_finetune.spec.references import DatasetInfo, DatasetRef, ModelSource
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.tags import read_tag
from prefect_finetune.targets.base import Target
from prefect_finetune.targets.saved import choose_target
from prefect_finetune.tasks.check import size_of
from prefect_finetune.tasks.own_metrics import tried_metrics


class Placed(NamedTuple):
    target: Target
    execution: Execution


def place(parameters: Group) -> Placed:
    """Return the run's target, and its compute settings with the GPU count settled."""
    compute = parameters.part(Compute)
    target = choose_target(compute)
    if compute.gpus is None:
        offered = 0 if compute.processes > 1 else target.default_gpus
        gpus = offered if target.max_gpus is None else min(offered, target.max_gpus)
        compute = compute.model_copy(update={"gpus": max(gpus, bool(compute.gpu_type))})
    execution = Execution(
        compute=compute,
        sharding=parameters.part(Sharding),
        tracking=parameters.part(Tracking),
        refresh=parameters.part(Outcome).refresh,
        emulate_gpus=current_settings().emulate_gpus,
        run_id=flow_run.id,
    )
    if execution.rehearsal:
        log("This is a rehearsal: each GPU is emulated by a CPU process.", logging.WARNING)
    return Placed(target, execution)


def pin(parameters: Group, store: FinetuneStore) -> ModelSource:
    model = pin_model(parameters.part(ModelChoice), store.opened, current_settings().base_folder, hub_token())
    log(f"Model: {model.name}" + (f" at commit {model.version[:12]}." if model.origin == "hub" else "."))
    return model


def training_run(
    p: FinetuneParameters,
    dataset: DatasetRef,
    base: ModelSource,
    placed: Placed,
    store: FinetuneStore,
    replayed: Sequence[DatasetRef] = (),
) -> Run[TrainJob]:
    """`replayed` is from `rows_to_replay`."""
    kind = kind_of(dataset.info.task)
    if type(p) not in kind.forms.values():
        labels = " If its answers are a few labels, set kind=classification." if kind.is_conversational else ""
        remedy = f"Use finetune/{kind.task}, or set text_columns and label_column.{labels}"
        raise InputError(f"data: it holds {kind.holds}. {remedy}")
    require_train_split(dataset.info)
    recipe = p.part(Recipe).with_only(kind.parts.recipe)
    kind.require_recipe(recipe, dataset.info)
    recipe = _with_rows_for_the_threshold(recipe, dataset, store.opened)
    scoring = p.part(Answering).part(Scoring)
    holder = _holder(p, dataset, scoring, store.opened, recipe.target_accuracy)
    if holder:  # now, while it costs nothing to stop
        _warn_of_a_leak(holder, dataset, store.opened)
    if isinstance(p, SizedParameters) and p.unset:
        recipe = recipe.model_copy(update=_usual_values(p, dataset, base, store))
    extras = pin_extras(p, dataset, store, replayed)
    guard = guard_rows(p, dataset, base, store, [dataset, *replayed])
    job = TrainJob(
        store=store.uri,
        key=finetune_key(dataset.id, base, recipe, extras),
        extras=extras,
        dataset=dataset,
        model=base,
        recipe=recipe,
        checkpointing=p.part(Checkpointing),
        tracking=p.part(Tracking),
    )
    rival = stored_model(holder, base.trust_remote_code) if holder else None
    all_rows = cross_validated_rows(store.opened, dataset) if recipe.cross_validate else None
    return Run(job, placed.execution, p, placed.target, store, scoring, rival, all_rows=all_rows, guard=guard)


def _with_rows_for_the_threshold(recipe: Recipe, dataset: DatasetRef, store: Store) -> Recipe:
    """Cross-validate where too few rows could be set aside, and refuse a target that no rows could show."""
    target = recipe.target_accuracy
    if not target:
        return recipe
    rows = dataset.info.splits["train"].rows
    needs_more = recipe.rows_set_aside(rows) < recipe.rows_for_a_threshold
    if recipe.cross_validate is None and needs_more and not is_split_by_time(store, dataset):
        log(
            f"Too few of the {rows:,} training rows could be set aside for target_accuracy, so all are cross-validated."
        )
        recipe = recipe.model_copy(update={"cross_validate": True})
    unseen = rows if recipe.cross_validate else recipe.rows_set_aside(rows)
    fewest = fewest_rows(target)
    if unseen < fewest:
        raise InputError(
            f"target_accuracy: showing {target:g} takes at least {fewest:,} rows that the model has "
            f"not learned, and this run has {unseen:,}. Add rows, or lower it."
        )
    return recipe


def scoring_run(
    p: EvaluateParameters, dataset: DatasetRef, model: ModelSource, placed: Placed, store: FinetuneStore
) -> Run[EvaluateJob]:
    if p.promote and model.origin != "stored":
        raise InputError("promote: only a stored model can hold a tag. Give the model as @ID, or leave promote out.")
    held = kind_of(dataset.info.task)
    kind = kind_of_model(model, store.opened, None) if model.artifact else held
    if kind.pipeline != held.pipeline:
        raise InputError(
            f"data: it holds {held.holds}, which {kind.model_noun} is not scored on. Check model and kind."
        )
    scoring = p.part(Scoring)
    extras = pin_extras(p, dataset, store)
    key = evaluate_key(dataset.id, model, scoring, extras=extras)
    job = EvaluateJob(store=store.uri, key=key, dataset=dataset, model=model, scoring=scoring, extras=extras)
    stored = store.opened.peek(f"models/{model.version}") if p.promote else None
    holder = _holder(p, dataset, scoring, store.opened, stored.as_model.target_accuracy if stored else None)
    rival = stored_model(holder, model.trust_remote_code) if holder else None
    return Run(
        job, placed.execution, p, placed.target, store, scoring, rival, guard=guard_rows(p, dataset, model, store)
    )


def require_train_split(info: DatasetInfo) -> None:
    if "train" not in info.splits:
        raise InputError(f"data: there is no train split, only {', '.join(info.splits)}. Add one.")


def profile_of(dataset: DatasetRef, store: FinetuneStore) -> Profile:
    artifact = store.opened.load(f"datasets/{dataset.id}")
    return profile(store.opened, artifact, kind_of(dataset.info.task).read_by_a_model)


def _usual_values(p: SizedParameters, dataset: DatasetRef, base: ModelSource, store: FinetuneStore) -> dict[str, float]:
    """Choose what is unset. No machine and no budget has a say, so the recipe is the same wherever it runs."""
    size = size_of(base, dataset, p.part(Prompting), store)
    usual = kind_of(dataset.info.task).usual_values(profile_of(dataset, store), size, p.batch_size, bool(p.lora_rank))
    chosen = {name: usual[name] for name in p.unset}
    log(f"Chosen from the data and the model: {show_values(chosen)}.")
    return chosen


def _holder(
    parameters: Group, dataset: DatasetRef, scoring: Scoring, store: Store, target_accuracy: float | None
) -> Artifact | None:
    """Return the model that a promotion must beat. Refuse a metric that fails, or a gate that cannot decide."""
    rules = parameters.part(Promotion)
    own = tried_metrics(parameters, dataset, store)
    if not rules.promote:
        return None
    if rules.promote_metric == COVERAGE and not (target_accuracy or COVERAGE in own):
        raise InputError("promote_metric: coverage needs a model that abstains. Train it with target_accuracy.")
    metric = choose_metric("promote_metric", rules.promote_metric, dataset.info, [*own, COVERAGE])
    kind_of(dataset.info.task).require_metric(metric, scoring, dataset.info)
    if rules.renamed_labels and not dataset.info.labels:
        raise InputError("renamed_labels: this data has no classes. Leave it out.")
    holder = holder_of(store, rules.promote, read_tag(store, rules.promote), dataset.info)
    if holder:
        changes = label_changes(store, holder, dataset.info, rules.renamed_labels)
        if changes.added and changes.dropped:
            log(f"Classes: {changes}. If one only has a new name, set renamed_labels=old=new.", logging.WARNING)
    return holder


def _warn_of_a_leak(holder: Artifact, dataset: DatasetRef, store: Store) -> None:
    info = dataset.info
    rows = rows_trained_on(store, holder, store.load(f"datasets/{dataset.id}"), str(info.decision_split))
    if rows != set():
        log(f"The {describe_leak('current model', rows, info)}, so the gate may make no decision.", logging.WARNING)
