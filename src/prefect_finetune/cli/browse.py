"""`ls`, `show` and `compare`."""

import math

from prefect_finetune.cli.output import Output, describe_time
from prefect_finetune.client import upkeep
from prefect_finetune.client.location import current_store
from prefect_finetune.formatting import (
    counted,
    describe_bytes,
    describe_figure,
    describe_interval,
    describe_rows,
    describe_seconds,
    filled,
    show_value,
    show_values,
)
from prefect_finetune.lineage import comparison
from prefect_finetune.lineage.details import Description, ModelDescription, describe_reference
from prefect_finetune.lineage.listing import Outline, list_page
from prefect_finetune.report.export import export_table
from prefect_finetune.report.result import summary_table
from prefect_finetune.report.sections import describe_verdict
from prefect_finetune.spec.plans import describe_spend
from prefect_finetune.spec.records import Verdict
from prefect_finetune.spec.run_names import short_name
from prefect_finetune.store.tags import Move

_ID_CHARACTERS = 12
_ABOUT_CHARACTERS = 44


def _standing(entry: Outline) -> str:
    if entry.withdrawn_from:
        return f"{', '.join(entry.withdrawn_from)}: withdrawn"
    return f"{entry.verdicts[-1].tag}: {entry.verdicts[-1].outcome}" if entry.verdicts else ""


def _line(entry: Outline) -> dict[str, str]:
    about = entry.about if len(entry.about) <= _ABOUT_CHARACTERS else f"...{entry.about[3 - _ABOUT_CHARACTERS :]}"
    return {
        "id": entry.id[:_ID_CHARACTERS],
        "kind": entry.type,
        "made": describe_time(entry.created) if entry.created else "",
        "size": describe_bytes(entry.bytes) if entry.created else "",
        "what": about,
        "score": f"{entry.score.metric} {describe_figure(entry.score.value)}" if entry.score else "",
        "run": short_name(entry.run or ""),
        "tags": ", ".join(entry.tags),
        "gate": _standing(entry),
    }


def list_artifacts(types: list[str], limit: int, page: int, output: Output) -> None:
    listed = list_page(current_store(), types, limit, page)
    output.table(list(map(_line, listed.artifacts)))
    pages = math.ceil(listed.total / limit)
    where = f"; this is page {page:,} of {pages:,} (--page)" if pages > 1 or page > 1 else ""
    output.line(f"{listed.total:,} in {listed.store}{where}")
    output.warn(listed.damaged)
    output.result(listed.as_json())


def list_tags(output: Output) -> None:
    listed = upkeep.list_tags()
    rows = [row | {"moves": str(row["moves"]), "moved": describe_time(row["moved"])} for row in listed["tags"]]
    output.table(rows)
    output.line(f"{counted(len(rows), 'tag')} in {listed['store']}")
    output.warn(listed["damaged"])
    output.result(listed)


def _facts(described: Description) -> dict[str, str]:
    dataset = described.dataset
    data = f"{describe_rows(dataset.rows)}; from {dataset.source}" if dataset.rows else "no longer in the store"
    run_id = f"({described.run_id})" if described.run_id else None
    size = describe_bytes(described.bytes)
    lines = {
        described.type.title(): f"{described.id}, {size}, made {describe_time(described.created)}",
        "Tags": ", ".join(described.tags),
        "Withdrawn": ", ".join(f"from {name}" for name in described.withdrawn_from),
        "Run": " ".join(filter(None, [described.run, run_id])),
        "Data": f"{dataset.id}: {data}",
    }
    if isinstance(described, ModelDescription):
        lines |= _model_facts(described)
    elif described.type != "dataset":
        lines["Of"] = described.about
    return filled(lines | {"Files": described.uri})


def _model_facts(model: ModelDescription) -> dict[str, str]:
    steps = counted(model.training.steps, "step")
    return {
        "Base model": f"{model.base_model.name} at {model.base_model.version}",
        "Recipe": show_values({name: value for name, value in model.recipe.items() if value is not None}),
        "Packages": ", ".join(f"{name} {version}" for name, version in model.packages.items()),
        "Training": f"{steps} in {describe_seconds(model.training.seconds)} on {model.hardware}",
        "Abstains": f"below a confidence of {model.min_confidence:.4f}" if model.min_confidence else "",
        "Cost": describe_spend(model.spend) if model.spend else "not recorded",
        "Exports": ", ".join(f"{each.id} ({each.format}, quantize={each.quantize})" for each in model.exports),
        "Reproduce": model.command,
    }


def _show_verdicts(verdicts: list[Verdict], output: Output) -> None:
    for verdict in verdicts:
        output.line(" ".join([f"\nThe gate ({verdict.outcome}): {describe_verdict(verdict)}", *verdict.warnings]))


def _move_row(move: Move) -> dict[str, str]:
    how = "undo" if move.undo else "set"
    if move.verdict:
        how = f"promoted: {move.verdict.reason}"
    return {"moved": describe_time(move.at), "to": move.artifact or "nothing", "by run": move.by or "", "how": how}


def show(reference: str, output: Output) -> None:
    described = describe_reference(current_store(), reference)
    output.facts(_facts(described))
    for scores in described.scores:
        output.line(f"\nScores on dataset {scores.dataset}:")
        output.table(summary_table(scores))
        for remark in (*scores.warnings.values(), *scores.findings.values()):
            output.line(remark)
    if described.export:
        output.line()
        output.table(export_table(described.export.scores, described.export.format))
    _show_verdicts(described.verdicts, output)
    if described.history:
        output.line(f"\nMoves of {reference.removeprefix('@')}:")
        output.table(list(map(_move_row, described.history)))
    output.result(described.as_json())


def _score_row(pair: comparison.ScorePair) -> dict[str, str]:
    return {
        "split": pair.split,
        "metric": pair.metric,
        "A": describe_figure(pair.a),
        "B": describe_figure(pair.b),
        "B - A": "" if pair.difference is None else f"{pair.difference:+.3f}",
        "95% interval": describe_interval(pair.interval, signed=True),
    }


def compare(a: str, b: str, output: Output) -> None:
    compared = comparison.compare(current_store(), a, b)
    output.facts({"A": compared.a, "B": compared.b})
    output.line()
    differences = compared.differences.items()
    output.table([{"differs": name, "A": show_value(x), "B": show_value(y)} for name, (x, y) in differences])
    output.line("" if differences else "They have the same data, recipe, hardware and packages.\n")
    output.table(list(map(_score_row, compared.scores)))
    if compared.scores and not compared.same_rows:
        output.line("They were scored on different datasets. Run evaluate/model on one dataset for a paired interval.")
    output.warn(compared.warnings)
    _show_verdicts(compared.verdicts, output)
    output.result(compared.as_json())
