"""What is learnt about an artifact after it is made. It stands beside the artifact, which never changes."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic import Field

from prefect_finetune.data.models import stored_model
from prefect_finetune.errors import DamagedArtifact
from prefect_finetune.keys import candidates, evaluate_key
from prefect_finetune.spec.parameters import Scoring
from prefect_finetune.spec.plans import Spend
from prefect_finetune.spec.records import StoredVerdict, Verdict
from prefect_finetune.spec.references import Record
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import key_target
from prefect_finetune.store.tags import Tag, read_tag, tag_names

T = TypeVar("T")
R = TypeVar("R")
_READERS = 8


class FirstRun(Record):
    """The first run that had an artifact as its main output."""

    run: str | None = None
    run_id: str | None = None
    spend: Spend | None = None
    """None if that run found it in the cache."""
    trust_remote_code: bool = False


class Notes(Record):
    first_run: FirstRun | None = Field(None, alias="origin")
    evaluations: list[str] = Field(default_factory=list)
    exports: list[str] = Field(default_factory=list)
    verdicts: list[StoredVerdict] = Field(default_factory=list)
    """The gate's last word on it for each tag and holder, oldest first."""
    text_columns: list[str] | None = None
    """Of a model: those of the file that it was last trained from."""
    findings: dict[str, str] | None = None
    """Of an evaluation: what the checks found. None if it is from before they were kept."""
    warnings: dict[str, str] = Field(default_factory=dict)
    """Of an evaluation: what is wrong with the model."""

    def run_of(self, artifact: Artifact) -> str | None:
        """Return the name of the run that made the artifact whose notes these are."""
        if artifact.type == "model" and artifact.as_model.flow_run:
            return artifact.as_model.flow_run
        return self.first_run.run if self.first_run else None


def in_threads(read: Callable[[T], R], names: Iterable[T]) -> list[R]:
    """Call a function on several names at once, since each request to S3 waits for an answer."""
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(read, names))


def read_each(read: Callable[[str], R], names: Iterable[str]) -> tuple[dict[str, R], dict[str, str]]:
    """Return what could be read, and what is wrong with the rest, by name."""

    def attempt(name: str) -> tuple[str, R | DamagedArtifact]:
        try:
            return name, read(name)
        except DamagedArtifact as error:
            return name, error

    found = in_threads(attempt, names)
    sound = {name: each for name, each in found if not isinstance(each, DamagedArtifact)}
    return sound, {name: str(each) for name, each in found if name not in sound}


def read_tags(store: Store) -> tuple[dict[str, Tag], dict[str, str]]:
    return read_each(lambda name: read_tag(store, name), tag_names(store))


def read_notes(store: Store, path: str) -> Notes:
    return Notes.model_validate(store.read_record(f"notes/{path}/lineage.json") or {})


def add_notes(
    store: Store,
    path: str,
    run: FirstRun | None = None,
    evaluation: str | None = None,
    verdict: Verdict | None = None,
    export: str | None = None,
) -> bool:
    """Returns whether anything was new."""
    added = False

    def change(record: dict[str, Any]) -> dict[str, Any] | None:
        nonlocal added
        known = Notes.model_validate(record)
        news: dict[str, Any] = {}
        if run and (known.first_run is None or (run.spend and not known.first_run.spend)):
            news["first_run"] = run
        if evaluation and evaluation not in known.evaluations:
            news["evaluations"] = [*known.evaluations, evaluation]
        if export and export not in known.exports:
            news["exports"] = [*known.exports, export]
        if verdict:
            others = [each for each in known.verdicts if (each.tag, each.holder) != (verdict.tag, verdict.holder)]
            news["verdicts"] = [*others, verdict]
        if not news:
            return None
        added = True
        return record | Notes(**news).model_dump(include=set(news))

    store.update_record(f"notes/{path}/lineage.json", change)
    return added


def replace_notes(store: Store, path: str, **values: Any) -> bool:
    """Returns whether that has changed anything."""
    if read_notes(store, path).model_dump(include=set(values)) == values:
        return False
    store.update_record(f"notes/{path}/lineage.json", lambda record: record | values)
    return True


def evaluations_of(store: Store, artifact: Artifact, notes: Notes) -> list[Artifact]:
    """Return a model's evaluations, those on its own dataset first. Without notes, they are found by their key.

    One that an earlier version made is passed over once the model has been scored again on that dataset.
    """
    if artifact.type != "model":
        return [artifact] if artifact.type == "evaluation" else []
    paths = [f"evaluations/{each}" for each in notes.evaluations]
    if not paths:
        key = evaluate_key(artifact.as_model.dataset, stored_model(artifact, False), Scoring())
        paths = list(filter(None, (key_target(store, each) for each in candidates(key, rehearsal=True))))
    stored = list(filter(None, map(store.peek, paths)))
    current = [each for each in stored if read_notes(store, each.path).findings is not None]
    scored_again = {each.dataset_id for each in current}
    shown = [each for each in stored if each in current or each.dataset_id not in scored_again]
    return sorted(shown, key=lambda each: each.dataset_id != artifact.dataset_id)
