"""`ls`, `show` and `compare`."""

import math
from typing import Any

from prefect_finetune.cli.output import Output, describe_time
from prefect_finetune.cli.tags import move_row
from prefect_finetune.client.location import current_store
from prefect_finetune.formatting import (
    counted,
    describe_bytes,
    describe_figure,
    describe_interval,
    describe_seconds,
    show_value,
    show_values,
)
from prefect_finetune.lineage.listing import list_page
from prefect_finetune.report.export import export_table
from prefect_finetune.report.result import score_table
from prefect_finetune.report.sections import describe_verdict
from prefect_finetune.spec.exports import ExportScores
from prefect_finetune.spec.plans import Spend, describe_spend
from prefect_finetune.spec.records import Verdict
from prefect_finetune.spec.run_names import short_name
from prefect_finetune.store.index import resolve
from prefect_finetune.store.tags import Move

_ID_CHARACTERS = 12
_ABOUT_CHARACTERS = 44


def _line(entry: dict[str, Any]) -> dict[str, str]:
    score, about = entry.get("score"), entry["about"]
    return {
        "id": entry["id"][:_ID_CHARACTERS],
        "kind": entry["kind"],
        "made": describe_time(entry["created"]) if "created" in entry else "",
        "size": describe_bytes(entry["bytes"]) if "bytes" in entry else "",
        "what": about if len(about) <= _ABOUT_CHARACTERS else f"...{about[3 - _ABOUT_CHARACTERS :]}",
        "score": f"{score['metric']} {describe_figure(score['value'])}" if score else "",
        "run": short_name(entry.get("run") or ""),
        "tags": ", ".join(entry["tags"]),
        "gate": "{tag}: {outcome}".format(**entry["verdicts"][-1]) if entry.get("verdicts") else "",
    }


def _show_verdicts(found: dict[str, Any], output: Output) -> None:
    for verdict in map(Verdict.model_validate, found["verdicts"]):
        output.line(" ".join([f"\nThe gate ({verdict.outcome}): {describe_verdict(verdict)}", *verdict.warnings]))


def list_artifacts(kinds: list[str], limit: int, page: int, output: Output) -> None:
    found = list_page(current_store(), kinds, limit, page)
    output.table(list(map(_line, found["artifacts"])))
    pages = math.ceil(found["total"] / limit)
    where = f"; this is page {page:,} of {pages:,} (--page)" if pages > 1 or page > 1 else ""
    output.line(f"{found['total']:,} in {found['store']}{where}")
    for problem in found["damaged"]:
        output.aside(f"Warning: {problem}")
    output.result(found)


def _facts(found: dict[str, Any]) -> dict[str, str]:
    dataset, size, made = found["dataset"], describe_bytes(found["bytes"]), describe_time(found["created"])
    rows = ", ".join(f"{count:,} {split}" for split, count in dataset.get("rows", {}).items())
    lines = {
        found["kind"].title(): f"{found['id']}, {size}, made {made}",
        "Tags": ", ".join(found["tags"]),
        "Run": " ".join(filter(None, [found["run"], f"({found['run_id']})" if found["run_id"] else None])),
        "Data": f"{dataset['id']}: " + (f"{rows}; from {dataset['source']}" if rows else "no longer in the store"),
    }
    if found["kind"] == "model":
        training, spend, hardware = found["training"], found["spend"], found["hardware"]
        steps = counted(training["steps"], "step")
        lines |= {
            "Base model": "{name} at {version}".format(**found["base_model"]),
            "Recipe": show_values({name: each for name, each in found["recipe"].items() if each is not None}),
            "Packages": ", ".join(f"{name} {version}" for name, version in found["packages"].items()),
            "Training": f"{steps} in {describe_seconds(training['seconds'])} on {hardware}",
            "Cost": describe_spend(Spend.model_validate(spend)) if spend else "not recorded",
            "Exports": ", ".join("{id} ({format}, quantize={quantize})".format(**each) for each in found["exports"]),
            "Reproduce": found["command"],
        }
    elif found["kind"] != "dataset":
        lines["Of"] = found["about"]
    return {title: text for title, text in (lines | {"Files": found["uri"]}).items() if text}


def show(reference: str, output: Output) -> None:
    from prefect_finetune.lineage.details import describe_reference

    found = describe_reference(current_store(), reference)
    output.facts(_facts(found))
    for scores in found["scores"]:
        output.line(f"\nScores on dataset {scores['dataset']}:")
        output.table(
            score_table(scores["task"], scores["metrics"], scores["intervals"], scores["baseline"], scores["tfidf"])
        )
        for remark in (*scores["warnings"].values(), *scores["findings"].values()):
            output.line(remark)
    if export := found.get("export"):
        output.line()
        output.table(export_table(ExportScores.model_validate(export["scores"]), export["format"]))
    _show_verdicts(found, output)
    if found["history"]:
        output.line(f"\nMoves of {reference.removeprefix('@')}:")
        output.table([move_row(Move.model_validate(each)) for each in found["history"]])
    output.result(found)


def compare(a: str, b: str, output: Output) -> None:
    from prefect_finetune.lineage.details import comparison

    store = current_store()
    found = comparison(store, resolve(store, a), resolve(store, b))
    output.facts({"A": found["a"], "B": found["b"]})
    output.line()
    differences = found["differences"].items()
    output.table([{"differs": name, "A": show_value(x), "B": show_value(y)} for name, (x, y) in differences])
    output.line("" if found["differences"] else "They have the same data, recipe, hardware and packages.\n")
    output.table(
        [
            {"split": each["split"], "metric": each["metric"]}
            | {"A": describe_figure(each["a"]), "B": describe_figure(each["b"])}
            | {"B - A": "" if each["difference"] is None else f"{each['difference']:+.3f}"}
            | {"95% interval": describe_interval(each["interval"], signed=True)}
            for each in found["scores"]
        ]
    )
    if found["scores"] and not found["same_rows"]:
        output.line("They were scored on different datasets. Run evaluate/model on one dataset for a paired interval.")
    for warning in found["warnings"]:
        output.aside(f"Warning: {warning}")
    _show_verdicts(found, output)
    output.result(found)
