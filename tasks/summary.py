"""A run's result in words, for the terminal and the UI alike."""

from collections import Counter
from typing import Any

from prefect_finetune.spec.figures import score_table
from prefect_finetune.spec.plans import Spend, describe_spend
from prefect_finetune.spec.references import INSTRUCT, Training
from prefect_finetune.spec.units import counted, describe_mib, describe_seconds
from prefect_finetune.spec.verdicts import Verdict
from prefect_finetune.tasks.leaderboard import leaderboard_rows


def score_rows(result: dict[str, Any]) -> list[dict[str, str]]:
    return score_table(result, chat=result["dataset"]["task"] == INSTRUCT) if "metrics" in result else []


def main_rows(result: dict[str, Any]) -> list[dict[str, str]]:
    return leaderboard_rows(result) if "trials" in result else score_rows(result)


def headline(result: dict[str, Any]) -> str:
    """What came of a run, in the few words that the UI shows without a click."""
    if "trials" in result:
        best = [row for row in leaderboard_rows(result) if row["rank"] == "1"]
        found = "; ".join(f"{row['metric']} {row['mean']} with {row['recipe']}" for row in best[:3])
        return f"Best of {len(result['trials']):,} trials: {found or 'none has a score'}"
    if made := result.get("predictions"):
        return f"{made['rows']:,} predictions"
    if not (rows := score_rows(result)):
        return "Rows: " + ", ".join(f"{count:,} {split}" for split, count in result["dataset"]["rows"].items())
    split = rows[0]["split"]
    scores = ", ".join(f"{row['metric']} {row['score']}" for row in rows if row["split"] == split)
    verdict = result.get("promotion")
    return f"{scores} on {split}" + (f"; {verdict['tag']}: {verdict['outcome']}" if verdict else "")


def describe_verdict(verdict: Verdict) -> str:
    action = {"promoted": "moves to", "rejected": "does not move to", "unchanged": "stays with"}[verdict.outcome]
    return f"{verdict.tag} {action} {verdict.candidate}, since {verdict.reason}."


def _sweep_facts(result: dict[str, Any]) -> dict[str, str]:
    counts = Counter(trial["status"] for trial in result["trials"])
    lines = {"Run": result["run"], "Trials": ", ".join(f"{count} {status}" for status, count in counts.items())}
    lines["Used"] = describe_spend(Spend.model_validate(result["spend"]))
    return lines | {name.title(): result[name] for name in ("tag", "best", "report") if result.get(name)}


def facts(result: dict[str, Any]) -> dict[str, str]:
    def cached(reference: dict[str, Any]) -> str:
        return " (cached)" if reference["cached"] else ""

    if "trials" in result:
        return _sweep_facts(result)
    dataset = result["dataset"]
    sizes = ", ".join(f"{rows:,} {split}" for split, rows in dataset["rows"].items())
    lines = {"Run": result["run"], "Dataset": f"{dataset['id']}{cached(dataset)}: {dataset['task']}, {sizes}"}
    if "tag" in result:
        lines["Tag"] = result["tag"]
    if changes := result.get("changes"):
        lines["Changed"] = "; ".join(changes.values())
    if "promotion" in result:
        lines["Promotion"] = describe_verdict(Verdict.model_validate(result["promotion"]))
    if "training" in result:
        training = Training.model_validate(result["training"])
        resumed = f", resumed from step {training.resumed_from_step:,}" if training.resumed_from_step else ""
        duration = describe_seconds(training.seconds)
        lines["Training"] = (
            f"{counted(training.steps, 'step')} in {duration} on {training.hardware}{resumed}{cached(result['model'])}"
        )
        if training.peak_memory_mib:
            estimate = describe_mib(training.estimated_memory_mib)
            lines["Memory"] = (
                f"{describe_mib(training.peak_memory_mib)} at most (estimated: {estimate}), {training.strategy}"
            )
    attempts = result.get("attempts", [])
    if len(attempts) > 1 or any(attempt["flow_run"] for attempt in attempts):
        lines["Used"] = describe_spend(Spend.model_validate(result["spend"]), len(attempts))
    if evaluation := result.get("evaluation"):
        unscored = [split for split in evaluation["rows"] if split not in result["metrics"]]
        note = f" ({', '.join(unscored)}: no labels, so no score)" if unscored else ""
        lines["Predictions"] = f"{evaluation['uri']}/predictions{cached(evaluation)}{note}"
    if made := result.get("predictions"):
        empty = f", none for {made['unanswered']:,} of the input's" * bool(made["unanswered"])
        lines["Predictions"] = f"{made['uri']}{cached(made)}: {made['rows']:,} rows{empty}"
        lines |= {"Output": made["output"]} if made["output"] else {}
    elif "model" in result:
        lines["Model"] = result["model"]["uri"]
    elif not evaluation:
        lines["Files"] = dataset["uri"]
    return lines | {"Report": result["report"]}
