"""Several recipes, seeds or tasks, ranked."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.coordinator.approval import approved
from prefect_finetune.coordinator.extras import rows_to_replay
from prefect_finetune.coordinator.form_flow import final_state, form_flow
from prefect_finetune.coordinator.halving import survivors
from prefect_finetune.coordinator.preparing import pin, place, training_run
from prefect_finetune.coordinator.trials import Trial, run_trials
from prefect_finetune.errors import FinetuneError, InputError, LimitReached
from prefect_finetune.flows.finetune import finetune
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.sweeps import SweepForm, SweepParameters
from prefect_finetune.lineage.gate import choose_metric
from prefect_finetune.nodes.attempts import attempts
from prefect_finetune.planning.plan import require_feasible
from prefect_finetune.report.progress import log
from prefect_finetune.report.publishing import name_output, publish
from prefect_finetune.report.sweep import DATA, SweepResult, TrialResult, leaderboard
from prefect_finetune.run import Run
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.parameters import ModelChoice, Sampling
from prefect_finetune.spec.plans import Spend
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.spec.run_names import trial_name
from prefect_finetune.store import Store
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import check, download
from prefect_finetune.tasks.fine_tune import fine_tune_until_pause
from prefect_finetune.tasks.own_metrics import tried_metrics


def _sweep(p: SweepParameters, store: FinetuneStore) -> SweepResult:
    trials = _prepare(p, store)

    def train_until(chosen: list[Trial], share: float | None) -> None:
        run_trials(trials, chosen, p.concurrency, p.max_cost, partial(_run_trial, pause_at=share))

    train_until(survivors(trials, p, train_until) if p.search == "halving" else trials, None)
    unfinished = [trial for trial in trials if not (trial.result or trial.stopped_at)]
    if not any(trial.result for trial in trials):
        raise next((each.error for each in trials if each.error), LimitReached("max_cost allows no trial. Raise it."))
    if unfinished:
        lack = f"{len(unfinished):,} of {len(trials):,} trials have no result. Run the sweep again to do only those."
        log(lack, logging.WARNING)

    per_byte = _scores_per_byte(trials, store.opened) if p.has_several_bases else {}
    described = [_described(trial, per_byte) for trial in trials]
    board = leaderboard(described)
    result = SweepResult(
        run=flow_run.name, trials=described, complete=not unfinished, leaderboard=board, spend=_total(trials)
    )
    winners = [each.best_model for each in board if each.rank == 1]
    if len(winners) == 1:
        result.best = winners[0]
        name_output(result, f"models/{result.best}", p.tag, store.opened)
    elif p.tag:
        log(f"No trial has a defined score, so the tag {p.tag} stays where it was.", logging.WARNING)
    publish(result, result.sections(), store.opened)
    return result


def _train_until_pause(run: Run[TrainJob]) -> None:
    for attempt in attempts(run, approved(run, check(run))):
        with attempt as nodes:
            fine_tune_until_pause(run, nodes)


def _run_trial(trial: Trial, dollars: float | None, pause_at: float | None = None) -> None:
    assert trial.run
    job = trial.run.job.model_copy(update={"pause_at": pause_at})
    run = replace(trial.run, job=job, parameters=trial.run.parameters.model_copy(update={"max_cost": dollars}))
    run = replace(run, attempts=[])

    def body(_: FinetuneStore) -> dict[str, Any]:
        own = replace(run, execution=run.execution.model_copy(update={"run_id": flow_run.id}))
        if pause_at:
            _train_until_pause(own)
            return {"headline": f"Paused after {pause_at:.0%} of its steps"}
        trial.result = finetune(own)
        return trial.result.as_json()

    name = trial_name(str(flow_run.name), trial.values, trial.number, len(trial.spends) + 1)

    @flow(name="trial", flow_run_name=name, persist_result=False, result_serializer="json")
    def trial_flow(values: dict[str, Any]) -> State[Any]:
        return final_state(body, run.store)

    try:
        trial_flow(trial.values, return_state=True).result()
        trial.error = None
    except Exception as error:
        trial.error = error
        log(f"The trial ended: {error}", logging.WARNING)
    finally:
        trial.spends.append(run.spend)


def _prepare(p: SweepParameters, store: FinetuneStore) -> list[Trial]:
    if p.tag and any(len(p.axes.get(name, ())) > 1 for name in DATA):
        raise InputError("tag: a sweep over several datasets has no one winner. Leave it out, and tag them afterwards.")
    require_tag_for(store.opened, p.tag, "model")
    bases: dict[ModelChoice, ModelSource] = {}
    for _, parameters in p.trials():
        choice = parameters.part(ModelChoice)
        with suppress(FinetuneError):  # which its trial reports
            bases[choice] = bases.get(choice) or pin(choice, store)
    replayed = rows_to_replay(p.trials()[0][1], store)
    datasets: dict[str, DatasetRef] = {}
    trials = []
    for number, (values, parameters) in enumerate(p.trials(), start=1):
        trial = Trial(number, values)
        trials.append(trial)
        try:
            placed = place(parameters)
            base = bases.get(parameters.part(ModelChoice)) or pin(parameters, store)
            rows = (parameters.source, parameters.part(Sampling))
            if repr(rows) not in datasets:  # with all that any trial learns in view, so that all get the same rows
                datasets[repr(rows)] = download(*rows, store, models=list(bases.values()), learned=replayed)
            trial.run = training_run(parameters, datasets[repr(rows)], base, placed, store, replayed)
        except FinetuneError as error:
            trial.error = error
            log(f"The trial {trial.label} cannot start: {error}", logging.WARNING)
            continue
        info = trial.run.job.dataset.info
        own = tried_metrics(parameters, trial.run.job.dataset, store.opened) if p.metric else {}
        trial.metric = choose_metric("metric", p.metric, info, own)
        if p.has_several_bases and kind_of(info.task).depends_on_base(trial.metric):
            raise InputError(
                f"metric: {trial.metric} measures each model against its own base, so it cannot rank different bases. "
                "Add a metric of their answers, as in metrics=judge metric=judge."
            )
    return trials


def _scores_per_byte(trials: list[Trial], store: Store) -> dict[Trial, float | None]:
    """Return the losses that rank language models, if their tokenizers differ."""
    scored = {}
    tokens = set()
    for trial in trials:
        if trial.run and trial.result and trial.result.evaluation:
            info = trial.run.job.dataset.info
            kind = kind_of(info.task)
            split = str(info.decision_split)
            figures = trial.result.metrics[split]
            if kind.depends_on_tokenizer(str(trial.metric)) and "tokens" in figures:
                evaluation = store.load(f"evaluations/{trial.result.evaluation.id}")
                scored[trial] = kind.outcomes_per_byte(store, evaluation, split).score("loss")
                tokens.add(figures["tokens"])
    return scored if len(tokens) > 1 else {}


def _described(trial: Trial, per_byte: dict[Trial, float | None]) -> TrialResult:
    found: dict[str, Any] = {"error": str(trial.error) if trial.error else None}
    if trial.run:
        info = trial.run.job.dataset.info
        found |= {"metric": "per_byte_loss" if per_byte else trial.metric, "stopped_at": trial.stopped_at}
        result = trial.result
        if result and result.model:
            score = per_byte.get(trial, result.metrics[str(info.decision_split)].get(str(trial.metric)))
            found |= {"run": result.run, "model": result.model.id, "metrics": result.metrics, "score": score}
            found |= {"warnings": result.warnings, "findings": result.findings}
    return TrialResult(values=trial.values, status=trial.status, **found)


def _total(trials: list[Trial]) -> Spend:
    spends = [spend.model_dump() for trial in trials for spend in trial.spends]
    parts = {name: [spend[name] for spend in spends] for name in Spend.model_fields}
    return Spend.model_validate({name: None if None in each else round(sum(each), 4) for name, each in parts.items()})


def _plan(p: SweepParameters, store: FinetuneStore) -> dict[str, Any]:
    entries = []
    for trial in _prepare(p, store):
        entry = {"values": trial.values, "cached": False, "estimated_seconds": None, "estimated_dollars": None}
        try:
            if trial.run:
                plan = check(trial.run)
                require_feasible(plan)
                estimates = {"estimated_seconds", "estimated_dollars"}
                entry |= plan.offers[0].model_dump(include=estimates) if plan.has_work else dict.fromkeys(estimates, 0)
                entry["cached"] = not plan.has_work
        except FinetuneError as error:
            trial.error = error
        entries.append(entry | {"error": str(trial.error) if trial.error else None})
    return {"trials": entries}


grid = form_flow("sweep/grid", SweepForm, _sweep)
grid.plan = _plan
grid.result_type = SweepResult
