"""The parts of a report that every kind has: the gate's decision, and the loss curve."""

from pathlib import PurePath

import numpy as np

from prefect_finetune.formatting import bullets, filled, png_url, table
from prefect_finetune.lineage.labels import LabelChanges
from prefect_finetune.spec.records import History, Section, SuspectRow, Verdict
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import read_history


def describe_verdict(verdict: Verdict) -> str:
    if verdict.outcome == "undecided":
        return f"{verdict.tag} stays, with no decision on {verdict.candidate}, since {verdict.reason}."
    action = {"promoted": "moves to", "rejected": "does not move to", "unchanged": "stays with"}[verdict.outcome]
    changes = str(LabelChanges(verdict.added_labels, verdict.dropped_labels, verdict.renamed_labels))
    classes = f" Classes: {changes}." if changes else ""
    return f"{verdict.tag} {action} {verdict.candidate}, since {verdict.reason}.{classes}"


def describe_proposal(verdict: Verdict) -> str:
    return " ".join([f"If you approve, {describe_verdict(verdict)}", *verdict.warnings])


def verdict_section(verdict: Verdict) -> Section:
    facts = {"Decision": describe_verdict(verdict), "Warning": " ".join(verdict.warnings)}
    if verdict.rows:
        counts = f"{verdict.rows_better:,} got better and {verdict.rows_worse:,} worse"
        facts["Rows"] = f"of {verdict.rows:,} in {verdict.split}, {counts}"
    rows = [
        {"row": str(row.idx), "change": "better" if row.better else "worse"}
        | ({} if row.label is None else {"label": row.label})
        | {"before": row.before, "after": row.after, "text": row.text}
        for row in verdict.changed_rows
    ]
    text = f"{bullets(filled(facts))}\n\n{table(rows)}"
    return Section(
        key="promotion",
        description=f"The gate of {verdict.tag}: {verdict.outcome}",
        format="markdown",
        data=text,
        holds_rows=bool(rows),
    )


def _place(row: SuspectRow) -> str:
    return f"{PurePath(row.file).name}, line {row.line:,}" if row.file else f"{row.split}, row {row.position + 1:,}"


def suspects_section(suspects: list[SuspectRow]) -> Section:
    rows = [
        {
            "where": _place(row),
            "label": row.label,
            "suggestion": row.suggestion,
            "from": row.disputed_by,
            "text": row.text,
        }
        for row in suspects
    ]
    description = "The rows most likely to be mislabelled. The suggestions are model-labelled"
    return Section(key="suspect-labels", description=description, format="markdown", data=table(rows), holds_rows=True)


def loss_curve(history: History) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    finite = [record for record in history.steps if record.loss is not None]
    steps = np.array([record.step for record in finite])
    losses = np.array([record.loss for record in finite], dtype=float)
    figure = Figure(figsize=(7, 3.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    window = len(losses) // 25
    if window > 1:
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
    return png_url(figure)


def loss_section(store: Store, model: Artifact) -> Section:
    curve = loss_curve(read_history(store, model))
    return Section(key="loss-curve", description=f"Loss of model {model.id}", format="image", data=curve)
