"""Pictures for the UI. Each is a PNG as a data URL: the UI can show that, and cannot read a folder or a bucket."""

import base64
import io
import warnings
from typing import Any

import numpy as np

from prefect_finetune.errors import printable
from prefect_finetune.spec.records import Breakdown, History


def loss_curve(history: History) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    finite = [record for record in history.steps if record.loss is not None]
    steps, losses = np.array([r.step for r in finite]), np.array([r.loss for r in finite], dtype=float)
    figure = Figure(figsize=(7, 3.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    if (window := len(losses) // 25) > 1:
        axes.plot(steps, losses, color="C0", alpha=0.25, linewidth=0.8, label="train")
        means = np.convolve(losses, np.ones(window) / window, mode="valid")
        axes.plot(steps[window - 1 :], means, color="C0", label=f"train, mean of {window} steps")
    else:
        axes.plot(steps, losses, ".-", color="C0", label="train")
    for number, split in enumerate(history.epochs[0].scores if history.epochs else (), start=1):
        values = np.array([epoch.scores[split]["loss"] for epoch in history.epochs], dtype=float)
        axes.plot([epoch.step for epoch in history.epochs], values, "o-", color=f"C{number}", label=split)
    axes.set(xlabel="step", ylabel="loss", ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return _data_url(figure)


def confusion_picture(breakdown: Breakdown) -> str:
    from matplotlib.figure import Figure

    counts, names = np.array(breakdown.confusion), list(breakdown.per_class)
    # Numbered as in the table by class, since a name may be long, or in a script that the font lacks.
    labels = [f"{printable(names[index])[:24]} #{index + 1}" for index in breakdown.confused]
    labels += ["(others)"] * (len(counts) - len(labels))
    shares, side = counts / counts.sum(axis=1, keepdims=True).clip(min=1), 3.5 + 0.32 * len(counts)
    figure = Figure(figsize=(side + 0.5, side), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, f"{counts[row, column]}", ha="center", va="center", color=colour, size=8)
    axes.set_xticks(range(len(labels)), labels, parse_math=False, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlabel="prediction", ylabel="label")
    return _data_url(figure)


def _data_url(figure: Any) -> str:
    image = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
        figure.savefig(image, format="png")
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
