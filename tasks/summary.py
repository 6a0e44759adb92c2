"""A run's result in words, for the terminal and the UI alike."""

import re
from datetime import timedelta
from typing import Any

from prefect_finetune.spec.references import Training, describe_figure


def score_rows(result: dict[str, Any]) -> list[dict[str, str]]:
    rows = []
    for split, figures in result.get("metrics", {}).items():
        baseline = result["baseline"].get(split, {})
        rows += [
            {
                "split": split,
                "rows": describe_figure(figures["rows"]),
                "metric": name,
                "score": describe_figure(value),
                "baseline": describe_figure(baseline[name]) if name in baseline else "",
            }
            for name, value in figures.items()
            if name not in ("rows", "loss")
        ]
    return rows


def facts(result: dict[str, Any]) -> dict[str, str]:
    def cached(reference: dict[str, Any]) -> str:
        return " (cached)" if reference["cached"] else ""

    dataset = result["dataset"]
    sizes = ", ".join(f"{rows:,} {split}" for split, rows in dataset["rows"].items())
    lines = {"Run": result["run"], "Dataset": f"{dataset['id']}{cached(dataset)}: {dataset['task']}, {sizes}"}
    if "training" in result:
        training = Training.model_validate(result["training"])
        resumed = f", resumed from step {training.resumed_from_step:,}" if training.resumed_from_step else ""
        duration = timedelta(seconds=round(training.seconds))
        lines["Training"] = (
            f"{training.steps:,} steps in {duration} on {training.hardware}{resumed}{cached(result['model'])}"
        )
    if evaluation := result.get("evaluation"):
        unscored = [split for split in evaluation["rows"] if split not in result["metrics"]]
        note = f" ({', '.join(unscored)}: no labels, so no score)" if unscored else ""
        lines["Predictions"] = f"{evaluation['uri']}/predictions{cached(evaluation)}{note}"
    if "model" in result:
        lines["Model"] = result["model"]["uri"]
    elif not evaluation:
        lines["Files"] = dataset["uri"]
    return lines


def summary_markdown(result: dict[str, Any]) -> str:
    return "\n".join(f"- **{name}:** {_literal(text)}" for name, text in facts(result).items())


def _literal(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&])", r"\\\1", text)
