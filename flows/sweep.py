"""Several recipes, seeds or tasks, ranked."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.errors import FinetuneError, InputError, LimitReached
from prefect_finetune.flows.coordinator import pin
from prefect_finetune.flows.finetune import finetune
from prefect_finetune.flows.form import form_flow
from prefect_finetune.flows.trials import Trial, run_trials
from prefect_finetune.lineage.gate import choose_metric
from prefect_finetune.lineage.markdown import table
from prefect_finetune.spec.plans import Spend
from prefect_finetune.spec.sweeps import SweepForm, SweepParameters
from prefect_finetune.tasks import download
from prefect_finetune.tasks.exhibits import Exhibit
from prefect_finetune.tasks.leaderboard import DATA, leaderboard, leaderboard_rows, trial_rows
from prefect_finetune.tasks.monitor import say
from prefect_finetune.tasks.plan import make_plan, require_feasible
from prefect_finetune.tasks.report import Report

R = TypeVar("R")


@form_flow("sweep", SweepForm)
def grid(p: SweepParameters, store: FinetuneStore) -> dict[str, Any]:
    """Fine-tune every combination of some parameters, seeds or GLUE tasks, and rank them."""
    trials, report = _prepare(p, store), Report(store)
    run_trials(trials, p.concurrency, p.max_cost, store)
    unfinished = [trial for trial in trials if not trial.result]
    if len(unfinished) == len(trials):
        raise next((each.error for each in trials if each.error), LimitReached("max_cost allows no trial. Raise it."))
    if unfinished:
        lack = f"{len(unfinished):,} of {len(trials):,} trials have no result. Run the sweep again to do only those."
        say(lack, logging.WARNING)

    result = report.result
    result |= {"trials": [_described(trial, p.metric) for trial in trials], "complete": not unfinished}
    result |= {"leaderboard": leaderboard(result["trials"]), "spend": _total(trials).model_dump()}
    if len(winners := [each["best_model"] for each in result["leaderboard"] if each["rank"] == 1]) == 1:
        result["best"] = winners[0]
        report.name(f"models/{winners[0]}", p.tag)
    elif p.tag:
        say(f"No trial has a defined score, so the tag {p.tag} stays where it was.", logging.WARNING)
    report.exhibits += [
        Exhibit(
            key="leaderboard", description="Mean and spread over seeds", kind="table", data=leaderboard_rows(result)
        ),
        Exhibit(key="trials", description="Every trial", kind="markdown", data=table(trial_rows(result))),
    ]
    return report.finish()


def _once(function: Callable[..., R]) -> Callable[..., R]:
    """For each set of arguments before the last, which is the store."""
    answers: dict[str, R] = {}

    def remembering(*arguments: Any) -> R:
        if (key := repr(arguments[:-1])) not in answers:
            answers[key] = function(*arguments)
        return answers[key]

    return remembering


def _prepare(p: SweepParameters, store: FinetuneStore) -> list[Trial]:
    if p.tag and any(len(p.axes.get(name, ())) > 1 for name in DATA):
        raise InputError("tag: a sweep over several datasets has no one winner. Leave it out, and tag them afterwards.")
    trials, pin_once, download_once = [], _once(pin), _once(download)
    for number, (values, parameters) in enumerate(p.trials(), start=1):
        trials.append(trial := Trial(number, values))
        try:
            trial.request = finetune(parameters, store, pin_once, download_once)
        except FinetuneError as error:
            trial.error = error
            say(f"The trial {trial.label} cannot start: {error}", logging.WARNING)
            continue
        info = trial.request.order.dataset.info
        if choose_metric("metric", p.metric, info) != "rouge_l" and info.is_chat and "model" in values and number == 1:
            say("Losses compare only between models with one tokenizer. Otherwise set metric=rouge_l.", logging.WARNING)
    return trials


def _described(trial: Trial, asked: str | None) -> dict[str, Any]:
    result, info = trial.result or {}, trial.request and trial.request.order.dataset.info
    metric = info and choose_metric("metric", asked, info)
    return {
        "values": trial.values,
        "status": trial.status,
        "run": result.get("run"),
        "model": result.get("model", {}).get("id"),
        "metric": metric,
        "score": result["metrics"][info.judged_on].get(metric) if result and info else None,
        "metrics": result.get("metrics"),
        "error": trial.error and str(trial.error),
    }


def _total(trials: list[Trial]) -> Spend:
    spends = [spend.model_dump() for trial in trials for spend in trial.spends]
    parts = {name: [spend[name] for spend in spends] for name in Spend.model_fields}
    return Spend.model_validate({name: None if None in each else round(sum(each), 4) for name, each in parts.items()})


def _plan(p: SweepParameters, store: FinetuneStore) -> dict[str, Any]:
    entries = []
    for trial in _prepare(p, store):
        entry = {"values": trial.values, "cached": False, "estimated_seconds": None, "estimated_dollars": None}
        try:
            if request := trial.request:
                require_feasible(plan := make_plan(request.order, request.budget, request.target, store))
                estimates = {"estimated_seconds", "estimated_dollars"}
                entry |= plan.offers[0].model_dump(include=estimates) if plan.has_work else dict.fromkeys(estimates, 0)
                entry["cached"] = not plan.has_work
        except FinetuneError as error:
            trial.error = error
        entries.append(entry | {"error": trial.error and str(trial.error)})
    return {"trials": entries}


grid.plan = _plan
