"""Ways to find an artifact: by the key of the work that made it, by id, by tag, or by a flow run's name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from prefect_finetune import __version__
from prefect_finetune.errors import DamagedArtifact, HubError, InputError
from prefect_finetune.formatting import show_value
from prefect_finetune.keys import candidates
from prefect_finetune.spec.fields import is_tag
from prefect_finetune.spec.jobs import Execution, Key
from prefect_finetune.spec.records import divergence, is_mostly_skipped, skipped_steps
from prefect_finetune.store.artifacts import (
    ARTIFACT_PATH,
    MANIFEST,
    Artifact,
    ArtifactType,
    Store,
    read_history,
    read_json,
)
from prefect_finetune.store.tags import read_tag

_NAMED_TYPES: tuple[ArtifactType, ...] = ("model", "dataset", "evaluation", "prediction", "export")
_PROMPTS_FILE = "config_sentence_transformers.json"
_REMEMBERED = 50
"""A cache miss is explained against this many of a step's latest results."""


@dataclass(frozen=True)
class Lookup:
    artifact: Artifact | None
    reason: str = ""
    """Why there is no artifact."""
    run_id: str | None = None
    """The run that made it."""

    def made_by(self, execution: Execution) -> bool:
        return self.run_id is not None and self.run_id == execution.run_id


def _key_path(key: Key) -> str:
    return f"keys/{key.stage}/{key.digest}.json"


def _latest_path(key: Key) -> str:
    return f"keys/{key.stage}/latest.json"


def file_name(run_name: str) -> str:
    return quote(run_name, safe="")[:200]


def _run_path(name: str) -> str:
    return f"runs/{file_name(name)}.json"


def report_path(run_name: str, run_id: str | None = None) -> str:
    """The id is for a run whose name an earlier run has had."""
    return f"reports/{file_name(run_name)}{f'-{run_id[:8]}' if run_id else ''}.html"


def latest_report(store: Store, run_name: str) -> str:
    record = store.read_record(_report_record(run_name)) or {}
    return str(record.get("report") or report_path(run_name))


def free_report_path(store: Store, run_name: str, run_id: str | None) -> str:
    """Return a path that replaces no other run's report, and make it the latest of that name."""
    if store.backend.read(report_path(run_name)) is None:
        return report_path(run_name)
    store.write_record(_report_record(run_name), {"report": report_path(run_name, run_id)})
    return report_path(run_name, run_id)


def _report_record(run_name: str) -> str:
    return f"reports/{file_name(run_name)}.json"


def _pointed_at(record: dict[str, Any] | None) -> str | None:
    target = str((record or {}).get("artifact"))
    return target if ARTIFACT_PATH.fullmatch(target) else None


def _recent_inputs(store: Store, key: Key) -> list[dict[str, Any]]:
    latest = store.read_record(_latest_path(key)) or {}
    return [each for each in (latest.get("inputs"), *latest.get("earlier", ())) if isinstance(each, dict)]


def point(store: Store, key: Key, artifact: Artifact, run_id: str | None = None) -> None:
    record = {"artifact": artifact.path, "inputs": key.inputs, "run_id": run_id, "release": __version__}
    store.write_record(_key_path(key), record)
    earlier = [each for each in _recent_inputs(store, key) if each != key.inputs]
    store.write_record(_latest_path(key), record | {"earlier": earlier[: _REMEMBERED - 1]})


def key_target(store: Store, key: Key) -> str | None:
    return _pointed_at(store.read_record(_key_path(key)))


def _known_fault(store: Store, artifact: Artifact, release: str | None) -> str | None:
    """Say what a release got wrong in a model, which then stays in the store and serves no run.

    `release` is the one that last made the artifact. Those before 0.5.0 did not say.
    """
    if release or artifact.type != "model":
        return None
    model = artifact.as_model
    subject = f"the stored model {artifact.id}"
    if model.packages["prefect-finetune"] == "0.3.0":
        return f"{subject} is from 0.3.0, which read text such as [SEP] as a special token"
    if model.recipe["precision"] == "auto" and model.training.precision != "fp32":
        return f"{subject} was trained in {model.training.precision} whether or not that hurt it"
    prompts = read_json(store, artifact, _PROMPTS_FILE)["prompts"] if _PROMPTS_FILE in artifact.manifest.files else {}
    if any(":" in prompt for prompt in prompts.values()):
        return f"{subject} got its prompt twice wherever a text began with it"
    steps = read_history(store, artifact).steps[: model.training.kept_step]
    if is_mostly_skipped(skipped_steps(steps), len(steps)):
        return f"{subject} skipped most of its steps"
    return f"{subject} diverged" if divergence(steps) else None


def look_up(store: Store, keys: list[Key]) -> Lookup:
    """The sound artifact of the first key that has one, or the reason why none has."""
    problem = None
    for key in keys:
        record = store.read_record(_key_path(key)) or {}
        if path := _pointed_at(record):
            try:
                artifact = store.load(path)
                fault = _known_fault(store, artifact, record.get("release"))
            except DamagedArtifact as error:
                fault = f"the stored copy is damaged: {error}"
            if not fault:
                return Lookup(artifact, run_id=record.get("run_id"))
            problem = problem or fault
    return Lookup(None, problem or _miss_reason(store, keys[0]))


def find_cached(store: Store, key: Key, execution: Execution) -> Lookup:
    """Return what may serve a run. With `refresh`, that is only what this very run has made."""
    found = look_up(store, candidates(key, execution.rehearsal))
    return Lookup(None, "refresh=true") if execution.refresh and not found.made_by(execution) else found


def _miss_reason(store: Store, key: Key) -> str:
    def differences(other: dict[str, Any]) -> list[str]:
        return [name for name in key.inputs | other if other.get(name) != key.inputs.get(name)]

    recent = _recent_inputs(store, key)
    if not recent:
        return "the store holds no earlier result of this step"
    related = [each for each in recent if not {"dataset", "model"} <= set(differences(each))]
    if not related:
        return "no recent result of this step has this dataset or this model"
    nearest = min(related, key=lambda each: len(differences(each)))
    if differences(nearest) == ["rehearsal"] and nearest.get("rehearsal"):
        return "the stored result is a rehearsal on emulated GPUs, which never serves a real run"
    changes = [f"{name} ({_show(nearest.get(name))} -> {_show(key.inputs.get(name))})" for name in differences(nearest)]
    if not changes:
        return "an earlier version's result may be wrong, or its key is gone"
    return f"it differs from the nearest result in {', '.join(changes)}"


def _show(value: Any) -> str:
    text = show_value(value)
    return text[:12] if re.fullmatch(r"[0-9a-f]{20,}", text) else text


def name_run(store: Store, run_name: str, path: str) -> None:
    """Let a flow run's name stand for its main output."""
    store.write_record(_run_path(run_name), {"artifact": path})


def resolve(store: Store, reference: str, artifact_type: ArtifactType | None = None) -> Artifact:
    """The artifact that a tag, a flow run's name, an id or a unique prefix of an id stands for, in that order."""
    name = reference.removeprefix("@")
    tagged = read_tag(store, name).artifact if is_tag(name) else None
    named = tagged or _pointed_at(store.read_record(_run_path(name)))
    paths = [named] if named else _with_prefix(store, name)
    if not paths:
        raise InputError(
            f'"{name}" is not an id or a run name in the store at {store.uri}, nor a tag. '
            "Use the id or the name that a finished run printed."
        )
    wanted = [path for path in paths if artifact_type is None or path.startswith(f"{artifact_type}s/")]
    if not wanted:
        raise InputError(
            f'"{name}" stands for {paths[0]}, which is not a {artifact_type}. Give the id of a {artifact_type}.'
        )
    if len(wanted) > 1:
        raise InputError(f'"{name}" could be {" or ".join(wanted[:5])}. Give more of the id.')
    try:
        return store.load(wanted[0])
    except DamagedArtifact as error:
        raise DamagedArtifact(f"{error}. Repeat the run that made it, and it will be rebuilt.") from None


@contextmanager
def suggesting_at(store: Store | None, parameter: str, name: str, artifact_type: ArtifactType) -> Iterator[None]:
    """Around looking for `name` on the Hub. If that fails and the store knows the name, an @ was left out."""
    try:
        yield
    except (InputError, HubError):
        stored = None
        with suppress(InputError, DamagedArtifact):
            stored = resolve(store, name, artifact_type) if store else None
        if stored:
            raise InputError(
                f'{parameter}: "{name}" is a stored {artifact_type}, which needs an @. Write {parameter}=@{name}.'
            ) from None
        raise


def _with_prefix(store: Store, prefix: str) -> list[str]:
    if not re.fullmatch(r"[0-9a-f]+", prefix):
        return []
    paths = [
        f"{artifact_type}s/{name}"
        for artifact_type in _NAMED_TYPES
        for name in store.backend.folders(f"{artifact_type}s", prefix)
    ]
    return [path for path in paths if store.backend.read(f"{path}/{MANIFEST}") is not None]
