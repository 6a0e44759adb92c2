"""Drift in a report."""

import numpy as np

from prefect_finetune.errors import printable
from prefect_finetune.formatting import png_url, table
from prefect_finetune.spec.records import Section
from prefect_finetune.spec.references import Drift, Shift

_BARS = 20
_AXES = {
    "class mix": "the likeliest class",
    "confidence": "confidence, from",
    "distance": "distance to the nearest training rows, from",
}


def describe_drift(drift: Drift) -> str:
    rows = f"the {drift.scored_rows:,} rows that the model was scored on"
    if not drift.detected:
        return f"None is found against {rows}."
    changed = ", ".join(name for name, shift in drift.shifts.items() if shift.detected)
    return f"These rows differ in {changed} from {rows}, so its scores may not hold. review/rows picks some to check."


def _picture(shifts: dict[str, Shift]) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(7, 2.9 * len(shifts)), dpi=110, layout="constrained")
    for axes, (title, shift) in zip(figure.subplots(len(shifts), squeeze=False)[:, 0], shifts.items(), strict=True):
        most_changed = sorted(shift.new, key=lambda name: -abs(shift.new[name] - shift.scored[name]))[:_BARS]
        names = [name for name in shift.new if name in most_changed]
        places = np.arange(len(names))
        axes.bar(places - 0.2, [shift.scored[name] for name in names], 0.4, label="scored rows", color="0.65")
        axes.bar(places + 0.2, [shift.new[name] for name in names], 0.4, label="these rows")
        slant = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if title == "class mix" else {}
        axes.set_xticks(places, [printable(name)[:24] for name in names], parse_math=False, **slant)
        axes.set_title(f"{title}: {'drift' if shift.detected else 'no drift'}", loc="left")
        axes.set(xlabel=_AXES[title], ylabel="share of rows")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return png_url(figure)


def drift_sections(drift: Drift) -> list[Section]:
    rows = [
        {
            "compared": name,
            "share of rows that moved": f"{shift.gap:.0%}",
            "p": f"{shift.p_value:.2g}",
            "drift": "yes" if shift.detected else "no",
        }
        for name, shift in drift.shifts.items()
    ]
    about = f"{drift.rows:,} of these rows beside {drift.scored_rows:,} scored rows"
    return [
        Section(key="drift", description=f"Drift: {about}", format="markdown", data=table(rows)),
        Section(key="drift-plot", description=about, format="image", data=_picture(drift.shifts)),
    ]
