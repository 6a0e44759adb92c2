"""Scores in words."""

from collections.abc import Sequence
from typing import Any

from prefect_finetune.spec.references import Figures


def describe_figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def describe_interval(ends: Sequence[float] | None, signed: bool = False) -> str:
    return " to ".join(f"{end:+.3f}" if signed else f"{end:.3f}" for end in ends or ())


def describe_figures(figures: Figures) -> str:
    return ", ".join(f"{name} {describe_figure(value)}" for name, value in figures.items())


def score_table(scores: dict[str, Any], chat: bool) -> list[dict[str, str]]:
    """From `metrics`, `baseline` and `intervals`."""
    rows, hidden = [], ("rows", "tokens", "answered_rows") if chat else ("rows", "loss")
    for split, figures in scores.get("metrics", {}).items():
        baseline, intervals = scores["baseline"].get(split, {}), scores["intervals"].get(split, {})
        rows += [
            {
                "split": split,
                "rows": describe_figure(figures["answered_rows" if name == "rouge_l" else "rows"]),
                "metric": name,
                "score": describe_figure(value),
                "95% interval": describe_interval(intervals.get(name)),
                "base model" if chat else "baseline": describe_figure(baseline[name]) if name in baseline else "",
            }
            for name, value in figures.items()
            if name not in hidden
        ]
    return rows
