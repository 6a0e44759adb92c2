"""Tags: names that move between artifacts. One record holds a tag and all its moves, so a move is one write."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from prefect_finetune.errors import DamagedArtifact, InputError
from prefect_finetune.spec.fields import TAG_RULE, is_tag
from prefect_finetune.spec.records import StoredVerdict, Verdict
from prefect_finetune.spec.references import Record
from prefect_finetune.store.artifacts import ARTIFACT_PATH, Store

_REFUSALS_KEPT = 100


class _Pointer(Record):
    artifact: str | None = None
    """None: the tag stands for nothing."""

    @field_validator("artifact")
    @classmethod
    def _only_artifacts(cls, path: str | None) -> str | None:
        return path if path and ARTIFACT_PATH.fullmatch(path) else None


class Move(_Pointer):
    at: str
    id: str | None = None
    by: str | None = None
    """A flow run's name. None: the command line."""
    undo: bool = False
    verdict: StoredVerdict | None = None
    """The gate's, if it made the move."""

    @property
    def how(self) -> str:
        if self.undo:
            return "undone"
        if self.verdict:
            return self.verdict.outcome
        return "set" if self.artifact else "deleted"


class Tag(_Pointer):
    history: list[Move] = Field(default_factory=list)
    refused: list[Move] = Field(default_factory=list)
    """The latest moves that the gate did not make."""
    unannounced: list[str] = Field(default_factory=list)
    """The ids of the moves that have had no event yet."""

    @model_validator(mode="after")
    def _ends_where_its_moves_do(self) -> Self:
        if self.history and self.history[-1].artifact != self.artifact:
            raise ValueError("the tag disagrees with its last move")
        return self

    @property
    def trail(self) -> list[str | None]:
        """What undoing would go back through, oldest first, ending with what the tag stands for now."""
        trail: list[str | None] = []
        for move in self.history:
            trail = trail[:-1] if move.undo else [*trail, move.artifact]
        return trail

    def was_undone_from(self, path: str) -> bool:
        """Whether the last time that the tag left this artifact was by an undo."""
        exits = [after for move, after in pairwise(self.history) if move.artifact == path]
        return bool(exits) and exits[-1].undo and self.artifact != path


def _path(name: str) -> str:
    if not is_tag(name):
        raise InputError(f'"{name}" is not a valid name: {TAG_RULE}.')
    return f"tags/{name}.json"


def read_tag(store: Store, name: str) -> Tag:
    try:
        return store.read_as(_path(name), Tag) or Tag()
    except DamagedArtifact as error:
        raise DamagedArtifact(f"{error}. Set it again with `tag REF {name}`, or `tag --delete {name}`.") from None


def tag_names(store: Store) -> list[str]:
    names = (path.removesuffix(".json") for path in store.backend.listing("tags") if path.endswith(".json"))
    return sorted(filter(is_tag, names))


def _move(store: Store, name: str, choose: Callable[[Tag], dict[str, Any] | None]) -> Tag:
    """Make the move that `choose` gives for the tag as it is at that moment, and return the tag from before."""
    move_id = uuid.uuid4().hex
    before = Tag()

    def change(record: dict[str, Any]) -> dict[str, Any] | None:
        nonlocal before
        tag = Tag.model_validate(record)
        if any(move.id == move_id for move in tag.history):
            return None  # the write arrived and its answer was lost
        before = tag
        fields = choose(tag)
        if fields is None:
            return None
        move = Move(at=datetime.now(UTC).isoformat(), id=move_id, **fields)
        history = [*record.get("history", []), move.model_dump()]
        return record | {"artifact": move.artifact, "history": history, "unannounced": [*tag.unannounced, move_id]}

    store.update_record(_path(name), change)
    return before


def require_tag_for(store: Store, name: str | None, artifact_type: str) -> None:
    """Refuse to move a tag to another type of artifact, where whatever loads it would break."""
    with suppress(DamagedArtifact):  # setting a damaged tag mends it
        held = read_tag(store, name).artifact if name else None
        if held and not held.startswith(f"{artifact_type}s/"):
            raise InputError(
                f'tag: "{name}" stands for {held}, and not for one of the {artifact_type}s. '
                f"Choose another name, or free this one with `prefect-finetune tag --delete {name}`."
            )


def set_tag(store: Store, name: str, path: str | None, by: str | None = None) -> str | None:
    """Let a tag stand for an artifact, or for nothing. Returns what it stood for before.

    A damaged record is kept beside the new one, since a person may still make out its history.
    """
    if path:
        require_tag_for(store, name, path.partition("/")[0].removesuffix("s"))
    try:
        read_tag(store, name)
    except DamagedArtifact:
        store.backend.write(f"{_path(name)}.damaged", store.backend.read(_path(name)) or b"")
        store.write_record(_path(name), Tag().model_dump())
    before = _move(store, name, lambda tag: None if tag.artifact == path else {"artifact": path, "by": by})
    return before.artifact


def replace_holder(store: Store, name: str, seen: Tag, path: str, by: str | None, verdict: Verdict) -> bool:
    """Move a tag only if it has not moved since it was `seen`."""
    move = {"artifact": path, "by": by, "verdict": verdict}
    before = _move(store, name, lambda tag: move if tag.history == seen.history else None)
    return before.history == seen.history


def note_refusal(store: Store, name: str, path: str, by: str | None, verdict: Verdict) -> None:
    move = Move(at=datetime.now(UTC).isoformat(), artifact=path, by=by, verdict=verdict)

    def change(record: dict[str, Any]) -> dict[str, Any]:
        return record | {"refused": [*record.get("refused", []), move.model_dump()][-_REFUSALS_KEPT:]}

    store.update_record(_path(name), change)


def claim_unannounced(store: Store, name: str) -> list[tuple[str | None, Move]]:
    """Return the moves that nobody else will announce, each after what the tag stood for before it."""
    claimed: list[tuple[str | None, Move]] = []

    def change(record: dict[str, Any]) -> dict[str, Any] | None:
        tag = Tag.model_validate(record)
        before = [None, *(move.artifact for move in tag.history)]
        claimed[:] = [pair for pair in zip(before, tag.history, strict=False) if pair[1].id in tag.unannounced]
        return record | {"unannounced": []} if claimed else None

    store.update_record(_path(name), change)
    return claimed


def undo_move(store: Store, name: str) -> tuple[str | None, str | None]:
    """Take back the latest move that still stands. Returns what the tag stood for, and what it stands for now."""

    def earlier(tag: Tag) -> str | None:
        return [None, *tag.trail][-2]

    def choose(tag: Tag) -> dict[str, Any]:
        if not tag.trail:
            raise InputError(f'The tag "{name}" has no move to undo. `prefect-finetune ls tags` shows the tags.')
        try:
            if path := earlier(tag):
                store.load(path)
        except DamagedArtifact as error:
            raise InputError(f"The tag cannot go back, because {error}. Move it with `tag REF {name}`.") from None
        return {"artifact": path, "undo": True}

    read_tag(store, name)  # a damaged tag is not one without moves
    before = _move(store, name, choose)
    return before.artifact, earlier(before)
