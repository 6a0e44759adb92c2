"""A tag's page in the Prefect UI: what it stands for, its history, and its scores over time."""

import re
from dataclasses import dataclass
from datetime import datetime

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterKey
from prefect.client.schemas.sorting import ArtifactSort

from prefect_finetune.formatting import bullets, describe_figure, filled, png_url, table
from prefect_finetune.keys import digest
from prefect_finetune.lineage.listing import Outline, outline
from prefect_finetune.lineage.notes import in_threads
from prefect_finetune.store import Store
from prefect_finetune.store.tags import Move, Tag, read_tag

_ENTRIES_SHOWN = 100


@dataclass(frozen=True)
class _Entry:
    at: datetime
    event: str
    path: str | None
    by: str | None
    took_the_tag: bool
    metric: str | None = None
    score: float | None = None
    reason: str = ""


def page_key(name: str) -> str:
    """An artifact's key has only lower-case letters, digits and dashes, so other names get a suffix of their own."""
    plain = re.sub("[^a-z0-9]", "-", name.lower())
    return f"tag-{plain}" if plain == name else f"tag-{plain}-{digest(name)[:6]}"


def _outline(store: Store, path: str | None) -> Outline | None:
    artifact = store.peek(path) if path else None
    return outline(store, artifact, {}) if artifact else None


def _entry(store: Store, move: Move, took_the_tag: bool) -> _Entry:
    at = datetime.fromisoformat(move.at)
    verdict = move.verdict
    if verdict:
        score = verdict.candidate_score
        return _Entry(at, move.how, move.artifact, move.by, took_the_tag, verdict.metric, score, verdict.reason)
    known = _outline(store, move.artifact)
    if known and known.score:
        return _Entry(at, move.how, move.artifact, move.by, took_the_tag, known.score.metric, known.score.value)
    return _Entry(at, move.how, move.artifact, move.by, took_the_tag)


def _history(store: Store, tag: Tag) -> list[_Entry]:
    """Oldest first."""
    events = [(move, True) for move in tag.history] + [(move, False) for move in tag.refused]
    latest = sorted(events, key=lambda event: event[0].at)[-_ENTRIES_SHOWN:]
    return in_threads(lambda event: _entry(store, *event), latest)


def _text(store: Store, name: str, tag: Tag, history: list[_Entry], has_plot: bool) -> str:
    current = _outline(store, tag.artifact)
    facts = {"Stands for": tag.artifact or "nothing"}
    if current:
        facts |= {"What it is": current.about, "Made by": current.run or ""}
    if has_plot:
        facts["Plot"] = f"the artifact {page_key(name)}-scores"
    rows = [
        {
            "when (UTC)": f"{entry.at:%Y-%m-%d %H:%M}",
            "event": entry.event,
            "id": (entry.path or "").partition("/")[2][:12],
            "score": f"{entry.metric} {describe_figure(entry.score)}" if entry.score is not None else "",
            "by": entry.by or "the command",
            "why": entry.reason,
        }
        for entry in reversed(history)
    ]
    return f"{bullets(filled(facts))}\n\n{table(rows)}"


def _plot(scored: list[_Entry]) -> str:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    for took_the_tag, style, label in ((True, "o-", "took the tag"), (False, "x", "did not")):
        entries = [entry for entry in scored if entry.took_the_tag == took_the_tag]
        if entries:
            times = [entry.at for entry in entries]
            axes.plot(times, [entry.score for entry in entries], style, drawstyle="steps-post", label=label)  # type: ignore[arg-type]
    locator = AutoDateLocator()  # type: ignore[no-untyped-call]
    axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.set(ylabel=f"{scored[-1].metric}, on the rows of its time")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return png_url(figure)


def renew_tag_page(store: Store, name: str) -> None:
    """Publish the page unless it is current. It belongs to no run, since the tag outlives them."""
    tag = read_tag(store, name)
    history = _history(store, tag)
    if not history:
        return
    scored = [entry for entry in history if entry.score is not None]
    scored = [entry for entry in scored if entry.metric == scored[-1].metric]
    key = page_key(name)
    text = _text(store, name, tag, history, has_plot=bool(scored))
    with get_client(sync_client=True) as client:
        own = ArtifactFilter(key=ArtifactFilterKey(any_=[key]))
        latest = client.read_artifacts(artifact_filter=own, sort=ArtifactSort.CREATED_DESC, limit=1)
        if latest and latest[0].data == text:
            return
        if scored:
            about = f"The scores of the tag {name}"
            client.create_artifact(
                ArtifactCreate(key=f"{key}-scores", type="image", data=_plot(scored), description=about)
            )
        about = f"The tag {name} stands for {tag.artifact or 'nothing'}"
        client.create_artifact(ArtifactCreate(key=key, type="markdown", data=text, description=about))
