"""The parts of a report that are no one kind's: the gate's decision, suspect labels, and the fields of JSON answers."""

from pathlib import PurePath

from prefect_finetune.formatting import bullets, counted, filled, shorten, table
from prefect_finetune.lineage.baselines import ScoredSplit
from prefect_finetune.lineage.labels import LabelChanges
from prefect_finetune.scores.json_fields import by_field
from prefect_finetune.spec.records import Section, SuspectRow, Verdict

_FIELDS_SHOWN = 30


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


def fields_sections(split: ScoredSplit) -> list[Section]:
    """Return the table of the JSON fields that went wrong, if any did."""
    outputs = split.outputs()
    scores = by_field(zip((each or "" for each in outputs.truth), outputs.guess, strict=True))
    worst = sorted(scores.items(), key=lambda field: -field[1].mistakes)[:_FIELDS_SHOWN]
    rows = [
        {"field": shorten(path, 60)}
        | {name: f"{getattr(score, name):,}" for name in ("right", "wrong", "missing", "extra")}
        | {"wanted, for example": shorten(score.example[0], 60), "given": shorten(score.example[1], 60)}
        for path, score in worst
        if score.example
    ]
    description = f"The fields that went wrong in {counted(len(outputs.rows), 'answer')}, on {split.name}"
    section = Section(key="json-fields", description=description, format="markdown", data=table(rows), holds_rows=True)
    return [section] if rows else []
