"""All that is known of one artifact, and how two differ."""

import re
from contextlib import suppress
from dataclasses import asdict
from itertools import product
from typing import Any, get_args

from prefect_finetune.data.tables import dataset_of, info_of, scored_families
from prefect_finetune.errors import DamagedArtifact, InputError
from prefect_finetune.formatting import run_command
from prefect_finetune.kinds import kind_of, scored_task
from prefect_finetune.lineage.baselines import known_tfidf
from prefect_finetune.lineage.gate import describe_leak, paired
from prefect_finetune.lineage.listing import outline, tags_by_artifact
from prefect_finetune.lineage.notes import Origin, evaluations_of, read_notes
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.scores.resampling import difference, interval
from prefect_finetune.spec.fields import is_tag
from prefect_finetune.spec.forms import FORMS
from prefect_finetune.spec.reading import GlueTask
from prefect_finetune.spec.references import Intervals, Training
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note
from prefect_finetune.store.index import resolve
from prefect_finetune.store.tags import read_tag

_UNCHECKED = {
    "earlier version": "These scores are from before 0.5.0, and may be too good. evaluate/model scores the model again."
}


def intervals_of(store: Store, evaluation: Artifact, remember: bool = True) -> Intervals:
    """A command that only reads does not `remember`, so it needs no write access."""

    def make() -> Intervals:
        dataset, info = dataset_of(store, evaluation)
        kind, made = kind_of(info.task), Intervals()
        for split, figures in evaluation.details["metrics"].items():
            families, made[split] = scored_families(store, dataset, split), {}
            for metric in (each for each in info.metrics if each in figures):
                ends = interval(metric, kind.outcomes(store, evaluation, split, metric), families)
                made[split][metric] = list(ends) if ends else None
        return made

    found: Intervals = cached_note(store, evaluation.path, "intervals", make, write=remember)
    return found


def hub_commit(version: str) -> str | None:
    """A folder's digest and an artifact's id have other lengths."""
    return version if re.fullmatch(r"[0-9a-f]{40}", version) else None


def reproduction(model: Artifact, origin: Origin) -> str:
    details, task = model.details, model.details["task"]
    name, values = ("glue", {"task": task}) if task in get_args(GlueTask) else (kind_of(task).task, {})
    values |= {"data": f"@{details['dataset']}", "model": details["base_model_name"]}
    values |= {"revision": commit} if (commit := hub_commit(details["base_model"])) else {}
    values |= {"trust_remote_code": True} if origin.trust_remote_code else {}
    defaults = {key: field.default for key, field in FORMS[name].model_fields.items()}
    recipe = details["recipe"] | ({"epochs": None} if details["recipe"]["max_steps"] else {})
    values |= {key: value for key, value in recipe.items() if value not in (None, defaults.get(key))}
    return run_command(name, values)


def _dataset(store: Store, dataset_id: str) -> dict[str, Any]:
    if (dataset := store.peek(f"datasets/{dataset_id}")) is None:
        return {"id": dataset_id}
    info = dataset.details["info"]
    rows = {split: size["rows"] for split, size in info["splits"].items()}
    return {"id": dataset_id, "source": dataset.details.get("source"), "rows": rows, "labels": info["labels"]}


def _scores(store: Store, evaluation: Artifact) -> dict[str, Any]:
    found = {"evaluation": evaluation.id, "task": scored_task(evaluation.details), "intervals": {}}
    with suppress(DamagedArtifact):  # the figures stand in the manifest; only the intervals need the rows
        found["intervals"] = intervals_of(store, evaluation, remember=False)
    found["tfidf"] = known_tfidf(store, evaluation)
    notes = read_notes(store, evaluation.path)
    found |= {"warnings": notes.warnings, "findings": _UNCHECKED if notes.findings is None else notes.findings}
    return found | {name: evaluation.details[name] for name in ("dataset", "metrics", "baseline")}


def describe_artifact(store: Store, artifact: Artifact) -> dict[str, Any]:
    details, kind, notes = artifact.details, artifact.type, read_notes(store, artifact.path)
    origin = notes.origin or Origin()
    found = outline(store, artifact) | {
        "tags": tags_by_artifact(store)[artifact.path],
        "run_id": origin.run_id,
        "spend": origin.spend.model_dump() if origin.spend else None,
        "dataset": _dataset(store, details.get("dataset", artifact.id)),
        "scores": [_scores(store, artifact)] if kind == "evaluation" else [],
    }
    if kind == "export":
        return found | {"export": details}
    if kind != "model":
        return found
    exports = filter(None, (store.peek(f"exports/{each}") for each in notes.exports))
    return found | {
        "task": details["task"],
        "base_model": {"name": details["base_model_name"], "version": details["base_model"]},
        "recipe": details["recipe"],
        "packages": details["packages"],
        "training": details["training"],
        "hardware": Training.model_validate(details["training"]).hardware,
        "scores": [_scores(store, each) for each in evaluations_of(store, artifact, notes)],
        "exports": [
            {"id": each.id} | {name: each.details[name] for name in ("format", "quantize")} for each in exports
        ],
        "command": reproduction(artifact, origin),
    }


def describe_reference(store: Store, reference: str) -> dict[str, Any]:
    """Describe what a reference stands for, with the moves of a tag."""
    found, name = describe_artifact(store, resolve(store, reference)), reference.removeprefix("@")
    return found | {"history": [move.model_dump() for move in (read_tag(store, name).history if is_tag(name) else ())]}


def _settings(found: dict[str, Any]) -> dict[str, Any]:
    base, dataset = found.get("base_model", {}), found["dataset"]
    return {
        "task": found.get("task"),
        "dataset": dataset["id"],
        **{f"{split} rows": rows for split, rows in dataset.get("rows", {}).items()},
        "labels": dataset.get("labels"),
        "model": base.get("name"),
        "revision": base.get("version"),
        **found.get("recipe", {}),
        "hardware": found.get("hardware"),
        **found.get("packages", {}),
    }


def _paired(store: Store, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Return the paired difference in each metric of the deciding split, where both were scored on the same rows."""
    found = {}
    with suppress(DamagedArtifact):
        evaluations = [store.load(f"evaluations/{each['evaluation']}") for each in (second, first)]
        dataset, info = dataset_of(store, evaluations[0])
        families = scored_families(store, dataset, str(info.decision_split))
        for metric in info.metrics if info.decision_split else ():
            with suppress(InputError):
                own, other, per_byte = paired(store, evaluations[0], evaluations[1], metric)
                if own.is_defined(metric) and other.is_defined(metric) and not per_byte:
                    found[metric] = asdict(difference(metric, own, other, families=families)) | {
                        "split": info.decision_split
                    }
    return found


def _leaks(store: Store, model: Artifact, role: str, scores: dict[str, Any]) -> list[str]:
    dataset = store.peek(f"datasets/{scores['dataset']}") if scores and model.type == "model" else None
    if not (dataset and (split := info_of(dataset).decision_split)):
        return []
    rows = rows_trained_on(store, model, dataset, split)
    return [f"{describe_leak(role, rows, info_of(dataset))}, which flatters its score."] if rows else []


def comparison(store: Store, first: Artifact, second: Artifact) -> dict[str, Any]:
    if first.type != second.type:
        raise InputError(f"{first.path} and {second.path} are of different kinds. Give two models, or two datasets.")
    a, b = describe_artifact(store, first), describe_artifact(store, second)
    before, after = _settings(a), _settings(b)
    pairs = sorted(product(a["scores"], b["scores"]), key=lambda pair: pair[0]["dataset"] != pair[1]["dataset"])
    x, y = pairs[0] if pairs else (dict[str, Any](), dict[str, Any]())
    same_rows = bool(x) and x["dataset"] == y["dataset"]
    tests, scores = _paired(store, x, y) if same_rows else {}, []
    for split, figures in x.get("metrics", {}).items():
        for metric in (name for name in x["intervals"].get(split, figures) if name in y["metrics"].get(split, ())):
            one, other, test = figures[metric], y["metrics"][split][metric], tests.get(metric, {})
            scores.append(
                {"split": split, "metric": metric, "a": one, "b": other}
                | {"difference": None if None in (one, other) else other - one}
                | {"interval": list(test["interval"]) if test.get("split") == split else None}
            )
    names = [name for name in before | after if before.get(name) != after.get(name)]
    differences = {name: [before.get(name), after.get(name)] for name in names}
    verdicts = [each for each in a["verdicts"] + b["verdicts"] if each["holder"] in (first.id, second.id)]
    warnings = _leaks(store, first, "A", x) + _leaks(store, second, "B", y)
    found = {"a": first.id, "b": second.id, "differences": differences, "same_rows": same_rows, "scores": scores}
    return found | {"verdicts": verdicts, "warnings": warnings}
