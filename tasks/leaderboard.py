"""Ranking a sweep's recipes by their mean over seeds."""

from collections import defaultdict
from statistics import fmean, stdev
from typing import Any

from prefect_finetune.spec.figures import describe_figure
from prefect_finetune.spec.references import direction
from prefect_finetune.spec.units import describe_dollars, describe_seconds
from prefect_finetune.spec.values import show_values

DATA = ("task", "data", "subset")
"""Trials that differ in these are ranked apart, since they are scored on other rows."""


def _entry(trials: list[dict[str, Any]]) -> dict[str, Any]:
    scored = [trial for trial in trials if trial["score"] is not None]
    scores, metric = [trial["score"] for trial in scored], next((t["metric"] for t in trials if t["metric"]), None)
    best = max(scored, key=lambda trial: trial["score"] * direction(str(metric)), default={})
    return {
        "values": {name: value for name, value in trials[0]["values"].items() if name != "seed"},
        "metric": metric,
        "mean": fmean(scores) if scores else None,
        "std": stdev(scores) if len(scores) > 1 else None,
        "min": min(scores, default=None),
        "max": max(scores, default=None),
        "seeds": len(scores),
        "missing": len(trials) - len(scores),
        "best_model": best.get("model"),
    }


def leaderboard(trials: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A recipe that lacks a score for some seed ranks below those that have all: it may have diverged there."""
    groups: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        values = trial["values"]
        data = show_values({name: values[name] for name in DATA if name in values})
        groups[data][show_values({name: value for name, value in values.items() if name != "seed"})].append(trial)
    board = []
    for recipes in groups.values():
        entries = sorted(
            map(_entry, recipes.values()),
            key=lambda each: (not each["seeds"], each["missing"] > 0, -(each["mean"] or 0) * direction(each["metric"])),
        )
        board += [{"rank": rank if each["seeds"] else None} | each for rank, each in enumerate(entries, start=1)]
    return board


def leaderboard_rows(result: dict[str, Any]) -> list[dict[str, str]]:
    def figure(value: float | None) -> str:
        return "" if value is None else describe_figure(value)

    return [
        {
            "rank": str(each["rank"] or ""),
            "recipe": show_values(each["values"]) or "as given",
            "metric": each["metric"] or "",
            **{name: figure(each[name]) for name in ("mean", "std", "min", "max")},
            "seeds": f"{each['seeds']} of {each['seeds'] + each['missing']}",
            "best model": each["best_model"] or "",
        }
        for each in result["leaderboard"]
    ]


def trial_rows(result: dict[str, Any]) -> list[dict[str, str]]:
    return [
        {
            "trial": show_values(each["values"]),
            "status": each["status"],
            "score": describe_figure(each["score"]) if each["model"] else "",
            "run": each["run"] or "",
            "model or error": each["model"] or each["error"] or "",
        }
        for each in result["trials"]
    ]


def planned_rows(plan: dict[str, Any]) -> list[dict[str, str]]:
    """With the totals last."""
    trials = [each | {"name": show_values(each["values"])} for each in plan["trials"]]
    totals = {
        name: [each[name] for each in trials if not each["error"]]
        for name in ("estimated_seconds", "estimated_dollars")
    }
    total: dict[str, Any] = {name: None if None in each else sum(each) for name, each in totals.items()}
    total["name"] = "all"
    return [
        {
            "trial": each["name"],
            "est. time": describe_seconds(each["estimated_seconds"]),
            "est. total": describe_dollars(each["estimated_dollars"]),
            "note": each.get("error") or "cached" * each.get("cached", False),
        }
        for each in (*trials, total)
    ]
