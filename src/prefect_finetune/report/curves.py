"""How training went, step by step: its loss, and the figures of the model's own samples."""

from typing import Any

import numpy as np

from prefect_finetune.formatting import png_url
from prefect_finetune.kinds import kind_of
from prefect_finetune.spec.records import History, Section
from prefect_finetune.spec.references import Figures
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import read_history


def _draw(axes: Any, name: str, by_step: dict[int, Figures], history: History) -> None:
    from matplotlib.ticker import MaxNLocator

    steps = np.array([step for step, figures in by_step.items() if figures[name] is not None])
    values = np.array([by_step[step][name] for step in steps], dtype=float)
    window = len(values) // 25
    if window > 1:
        axes.plot(steps, values, color="C0", alpha=0.25, linewidth=0.8, label="train")
        means = np.convolve(values, np.ones(window) / window, mode="valid")
        axes.plot(steps[window - 1 :], means, color="C0", label=f"train, mean of {window} steps")
    else:
        axes.plot(steps, values, ".-", color="C0", label="train")
    for number, (split, figures) in enumerate(history.epochs[0].scores.items() if history.epochs else (), start=1):
        if name in figures:
            scores = np.array([epoch.scores[split][name] for epoch in history.epochs], dtype=float)
            axes.plot([epoch.step for epoch in history.epochs], scores, "o-", color=f"C{number}", label=split)
    low, high = axes.get_ylim()
    axes.set(ylabel=name, ylim=(low if values.min(initial=0) < 0 else 0, max(high, 1.05 * high)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def loss_curve(history: History, loss_name: str | None = "loss") -> str:
    """Draw a panel for each figure. Without a name, the loss gets none."""
    from matplotlib.figure import Figure

    by_step = {each.step: ({loss_name: each.loss} if loss_name else {}) | each.figures for each in history.steps}
    names = list(next(iter(by_step.values())))
    figure = Figure(figsize=(7, 2 + 1.5 * len(names)), dpi=110, layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for axes, name in zip(panels, names, strict=True):
        _draw(axes, name, by_step, history)
    panels[0].legend(frameon=False)
    panels[-1].set(xlabel="step")
    return png_url(figure)


def loss_section(store: Store, model: Artifact) -> Section:
    loss_name = kind_of(model.as_model.task).curve_metric
    curve = loss_curve(read_history(store, model), loss_name)
    description = f"{'Loss' if loss_name else 'Rewards'} of model {model.id}"
    return Section(key="loss-curve", description=description, format="image", data=curve)
