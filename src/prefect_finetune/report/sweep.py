"""A sweep's result, with its recipes ranked by their mean over seeds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean, stdev
from typing import Any, Self, TypeVar

from prefect_finetune.formatting import (
    describe_dollars,
    describe_figure,
    describe_figures,
    describe_seconds,
    filled,
    show_values,
    table,
)
from prefect_finetune.report.result import Result
from prefect_finetune.spec.plans import Spend, describe_spend
from prefect_finetune.spec.records import PauseRecord, Section
from prefect_finetune.spec.references import Record, Scores, direction

T = TypeVar("T")
DATA = ("task", "data", "subset")
"""Trials that differ in these are ranked apart, since they are scored on other rows."""


class TrialResult(Record):
    values: dict[str, Any]
    status: str
    run: str | None = None
    model: str | None = None
    metric: str | None = None
    score: float | None = None
    metrics: Scores | None = None
    warnings: dict[str, str] | None = None
    findings: dict[str, str] | None = None
    stopped_at: PauseRecord | None = None
    error: str | None = None

    @property
    def recipe(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name != "seed"}

    @property
    def note(self) -> str:
        if self.stopped_at:
            return f"at step {self.stopped_at.step:,}: {describe_figures(self.stopped_at.figures)}"
        return ". ".join([*(self.warnings or ()), *(self.findings or {}).values()])


class Ranking(Record):
    rank: int | None = None
    values: dict[str, Any]
    metric: str | None
    mean: float | None
    std: float | None
    min: float | None
    max: float | None
    seeds: int
    missing: int
    best_model: str | None

    @classmethod
    def of(cls, trials: list[TrialResult]) -> Self:
        scored = [(trial.score, trial.model) for trial in trials if trial.score is not None]
        scores = [score for score, _ in scored]
        metric = next((each.metric for each in trials if each.metric), None)
        _, best_model = max(scored, key=lambda each: each[0] * direction(str(metric)), default=(None, None))
        return cls(
            values=trials[0].recipe,
            metric=metric,
            mean=fmean(scores) if scores else None,
            std=stdev(scores) if len(scores) > 1 else None,
            min=min(scores, default=None),
            max=max(scores, default=None),
            seeds=len(scores),
            missing=len(trials) - len(scores),
            best_model=best_model,
        )

    def row(self) -> dict[str, str]:
        figures = {"mean": self.mean, "std": self.std, "min": self.min, "max": self.max}
        return {
            "rank": str(self.rank or ""),
            "recipe": show_values(self.values) or "as given",
            "metric": self.metric or "",
            **{name: "" if figure is None else describe_figure(figure) for name, figure in figures.items()},
            "seeds": f"{self.seeds} of {self.seeds + self.missing}",
            "best model": self.best_model or "",
        }


def by_recipe(trials: Iterable[T], values_of: Callable[[T], dict[str, Any]]) -> list[list[list[T]]]:
    """Group trials by their data, and then by all else but the seed."""
    groups: dict[str, dict[str, list[T]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        values = values_of(trial)
        data = show_values({name: values[name] for name in DATA if name in values})
        groups[data][show_values(values | {"seed": None})].append(trial)
    return [list(recipes.values()) for recipes in groups.values()]


def leaderboard(trials: list[TrialResult]) -> list[Ranking]:
    """A recipe that lacks a score for some seed ranks below those that have all: it may have diverged there."""
    board = []
    for recipes in by_recipe(trials, lambda trial: trial.values):
        entries = sorted(
            map(Ranking.of, recipes),
            key=lambda each: (not each.seeds, each.missing > 0, -(each.mean or 0) * direction(str(each.metric))),
        )
        board += [each.model_copy(update={"rank": n if each.seeds else None}) for n, each in enumerate(entries, 1)]
    return board


class SweepResult(Result):
    trials: list[TrialResult]
    complete: bool
    leaderboard: list[Ranking]
    spend: Spend
    best: str | None = None

    def table(self) -> list[dict[str, str]]:
        return [each.row() for each in self.leaderboard]

    def summary(self) -> str:
        best = [row for row in self.table() if row["rank"] == "1"]
        found = "; ".join(f"{row['metric']} {row['mean']} with {row['recipe']}" for row in best[:3])
        return f"Best of {len(self.trials):,} trials: {found or 'none has a score'}"

    def facts(self) -> dict[str, str]:
        counts = ", ".join(f"{count} {status}" for status, count in Counter(t.status for t in self.trials).items())
        lines = {"Run": self.run, "Trials": counts, "Used": describe_spend(self.spend)}
        return filled(lines | {"Tag": self.tag, "Best": self.best, "Report": self.report})

    def sections(self) -> list[Section]:
        trials = [
            {
                "trial": show_values(each.values),
                "status": each.status,
                "score": describe_figure(each.score) if each.model else "",
                "note": each.note,
                "run": each.run or "",
                "model or error": each.model or each.error or "",
            }
            for each in self.trials
        ]
        return [
            Section(key="leaderboard", description="Mean and spread over seeds", format="table", data=self.table()),
            Section(key="trials", description="Every trial", format="markdown", data=table(trials)),
        ]


def planned_rows(plan: dict[str, Any]) -> list[dict[str, str]]:
    """Return a row for each trial of a planned sweep, and one of totals."""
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
            "note": each.get("error") or ("cached" if each.get("cached") else ""),
        }
        for each in (*trials, total)
    ]
