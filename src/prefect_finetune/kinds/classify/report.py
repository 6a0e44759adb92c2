"""A scored split in a report: figures by class, the confusion matrix and the surest mistakes."""

from collections.abc import Iterator

import numpy as np

from prefect_finetune.errors import printable
from prefect_finetune.formatting import describe_figure, png_url, table
from prefect_finetune.kinds.classify.metrics import Breakdown
from prefect_finetune.spec.records import Section

_CLASSES_SHOWN = 200


def breakdown_sections(split: str, breakdown: Breakdown) -> Iterator[Section]:
    classes = [
        {"#": str(number), "class": name} | {figure: describe_figure(value) for figure, value in figures}
        for number, (name, figures) in enumerate(breakdown.per_class.items(), start=1)
    ]
    if classes:
        more = f"; the first {_CLASSES_SHOWN} of {len(classes):,}" if len(classes) > _CLASSES_SHOWN else ""
        shown = table(classes[:_CLASSES_SHOWN])
        yield Section(key="per-class", description=f"By class, on {split}{more}", format="markdown", data=shown)
    if breakdown.confusion:
        picture = confusion_picture(breakdown)
        yield Section(
            key="confusion-matrix", description=f"Labels and predictions, on {split}", format="image", data=picture
        )
    coverage = [
        {
            "rows answered": f"{each.share:.0%}",
            "accuracy": describe_figure(each.accuracy),
            "min_confidence": f"{each.min_confidence:g}",
        }
        for each in breakdown.coverage
    ]
    if coverage:
        description = f"Accuracy on {split} if only the surest rows are answered"
        yield Section(key="coverage", description=description, format="markdown", data=table(coverage))
    mistakes = [
        {"label": mistake.label, "prediction": mistake.prediction}
        | ({} if mistake.confidence is None else {"confidence": describe_figure(mistake.confidence)})
        | {"text": " || ".join(mistake.texts)}  # last, since the UI does not wrap cells
        for mistake in breakdown.mistakes
    ]
    description = f"The worst mistakes on {split}"
    yield Section(
        key="mistakes", description=description, format="markdown", data=table(mistakes) or "None.", holds_rows=True
    )


def confusion_picture(breakdown: Breakdown) -> str:
    from matplotlib.figure import Figure

    counts = np.array(breakdown.confusion)
    names = list(breakdown.per_class)
    # Numbered as in the table by class, since a name may be long, or in a script that the font lacks.
    labels = [f"{printable(names[index])[:24]} #{index + 1}" for index in breakdown.confused]
    labels += ["(others)"] * (len(counts) - len(labels))
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    side = 3.5 + 0.32 * len(counts)
    figure = Figure(figsize=(side + 0.5, side), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, f"{counts[row, column]}", ha="center", va="center", color=colour, size=8)
    axes.set_xticks(range(len(labels)), labels, parse_math=False, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlabel="prediction", ylabel="label")
    return png_url(figure)
