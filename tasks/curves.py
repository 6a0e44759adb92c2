"""The loss curve."""

import base64
import io

import numpy as np

from prefect_finetune.spec.references import History


def loss_curve(history: History) -> str:
    """A PNG as a data URL: the UI can show that, whereas it cannot read a folder or a private bucket."""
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
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
