"""Several recipes, seeds or tasks, ranked."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from prefect.runtime import flow_run

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.errors import FinetuneError, InputError, LimitReached
from prefect_finetune.flows.coordinator import pin
from prefect_finetune.flows.finetune import prepare
from prefect_finetune.flows.form import form_flow
from prefect_finetune.flows.halving import survivors
from prefect_finetune.flows.trials import Trial, run_trials
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.gate import choose_metric
from prefect_finetune.planning.plan import require_feasible
from prefect_finetune.report.progress import log
from prefect_finetune.report.publishing import name_output, publish
from prefect_finetune.report.sweep import DATA, SweepResult, TrialResult, leaderboard
from prefect_finetune.spec.parameters import ModelChoice
from prefect_finetune.spec.plans import Spend
from prefect_finetune.spec.sweeps import SweepForm, SweepParameters
from prefect_finetune.store import Store
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import check, download
from prefect_finetune.tasks.own_metrics import own_metrics

R = TypeVar("R")


def _sweep(p: SweepParameters, store: FinetuneStore) -> SweepResult:
    trials = _prepare(p, store)
    run_trials(trials, survivors(trials, p) if p.search == "halving" else trials, p.concurrency, p.max_cost)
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
    if len(winners := [each.best_model for each in board if each.rank == 1]) == 1:
        result.best = winners[0]
        name_output(result, f"models/{result.best}", p.tag, store.opened)
    elif p.tag:
        log(f"No trial has a defined score, so the tag {p.tag} stays where it was.", logging.WARNING)
    publish(result, result.sections(), store.opened)
    return result


def _once(function: Callable[..., R]) -> Callable[..., R]:
    """Cache a function by its positional arguments before the last, which is the store."""
    answers: dict[str, R] = {}

    def remembering(*arguments: Any, **_: Any) -> R:
        if (key := repr(arguments[:-1])) not in answers:
            answers[key] = function(*arguments)
        return answers[key]

    return remembering


def _prepare(p: SweepParameters, store: FinetuneStore) -> list[Trial]:
    if p.tag and any(len(p.axes.get(name, ())) > 1 for name in DATA):
        raise InputError("tag: a sweep over several datasets has no one winner. Leave it out, and tag them afterwards.")
    require_tag_for(store.opened, p.tag, "model")
    pin_once, bases = _once(pin), []
    for _, parameters in p.trials():
        with suppress(FinetuneError):  # which its trial reports
            bases.append(pin_once(parameters.part(ModelChoice), store))
    download_once = _once(partial(download, models=bases))  # so that all are scored on the same rows
    trials, own = [], own_metrics(p, store.opened)
    for number, (values, parameters) in enumerate(p.trials(), start=1):
        trials.append(trial := Trial(number, values))
        try:
            trial.run = prepare(parameters, store, pin_once, download_once)
        except FinetuneError as error:
            trial.error = error
            log(f"The trial {trial.label} cannot start: {error}", logging.WARNING)
            continue
        info = trial.run.work.dataset.info
        trial.metric = choose_metric("metric", p.metric, info, own)
        if p.has_several_bases and kind_of(info.task).depends_on_base(trial.metric):
            raise InputError(
                f"metric: {trial.metric} measures each model against its own base, so it cannot rank different bases. "
                "Add a metric of their answers, as in metrics=judge metric=judge."
            )
    return trials


def _scores_per_byte(trials: list[Trial], store: Store) -> dict[Trial, float | None]:
    """Return the losses that rank language models, if their tokenizers differ."""
    scored, tokens = {}, set()
    for trial in trials:
        if trial.run and trial.result and trial.result.evaluation:
            info = trial.run.work.dataset.info
            kind, split = kind_of(info.task), str(info.decision_split)
            if kind.depends_on_tokenizer(str(trial.metric)) and "tokens" in (figures := trial.result.metrics[split]):
                evaluation = store.load(f"evaluations/{trial.result.evaluation.id}")
                scored[trial] = kind.outcomes_per_byte(store, evaluation, split).score("loss")
                tokens.add(figures["tokens"])
    return scored if len(tokens) > 1 else {}


def _described(trial: Trial, per_byte: dict[Trial, float | None]) -> TrialResult:
    found: dict[str, Any] = {"error": str(trial.error) if trial.error else None}
    if trial.run:
        info = trial.run.work.dataset.info
        found |= {"metric": "per_byte_loss" if per_byte else trial.metric, "stopped_at": trial.stopped_at}
        if (result := trial.result) and result.model:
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
                require_feasible(plan := check(trial.run))
                estimates = {"estimated_seconds", "estimated_dollars"}
                entry |= plan.offers[0].model_dump(include=estimates) if plan.has_work else dict.fromkeys(estimates, 0)
                entry["cached"] = not plan.has_work
        except FinetuneError as error:
            trial.error = error
        entries.append(entry | {"error": str(trial.error) if trial.error else None})
    return {"trials": entries}


grid = form_flow("sweep/grid", SweepForm, _sweep)
grid.plan, grid.result_type = _plan, SweepResult
