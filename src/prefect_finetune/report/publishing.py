"""Publishing a run's outcome: the names of its output, its page in the store, and its artifacts in the Prefect UI."""

import shlex
from collections.abc import Callable
from datetime import UTC, datetime
from html import escape
from urllib.parse import urlsplit

from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from prefect_finetune.errors import printable
from prefect_finetune.formatting import bullets, table
from prefect_finetune.lineage.notes import FirstRun, add_notes
from prefect_finetune.report.events import announce_tag
from prefect_finetune.report.progress import log
from prefect_finetune.report.result import Result
from prefect_finetune.spec.records import Section
from prefect_finetune.spec.run_names import short_name
from prefect_finetune.store import Store
from prefect_finetune.store.index import free_report_path, name_run
from prefect_finetune.store.tags import set_tag

_CREATE: dict[str, Callable[..., object]] = {
    "markdown": create_markdown_artifact,
    "table": create_table_artifact,
    "image": create_image_artifact,
}
_WITHHELD = "This part quotes your data, so it is not sent to Prefect Cloud. The run's report in the store has it."
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 2.2rem 0 .6rem; border-bottom: 1px solid #d5d9e0 }
section { overflow-wrap: break-word; overflow-x: auto } img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: left; vertical-align: top } tbody tr:nth-child(odd) { background: #f3f5f8 }
@media (prefers-color-scheme: dark) {
  :root { color-scheme: dark } body { color: #dfe3ea; background: #14171d } h2 { border-color: #39404c }
  tbody tr:nth-child(odd) { background: #1e232c }
}
"""
# Rows are users' text. They are escaped, and this keeps the page from loading or running anything besides.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _html(section: Section) -> str:
    from markdown_it import MarkdownIt

    if section.format == "image":
        body = f'<img alt="{escape(section.description)}" src="{escape(section.data)}">'
    else:
        text = table(section.data) if section.format == "table" else section.data
        body = MarkdownIt("js-default").render(text)  # with tables, and without raw HTML
    return f'<section id="{escape(section.key)}"><h2>{escape(section.description)}</h2>\n{body}</section>\n'


def _page(title: str, headline: str, sections: list[Section]) -> str:
    """Return a report as HTML that needs nothing else."""
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n"
        f"<h1>{escape(title)}</h1>\n<p>{escape(headline)}</p>\n{''.join(map(_html, sections))}</html>\n"
    )


def _is_prefect_cloud() -> bool:
    settings = get_current_settings()
    host = urlsplit(settings.api.url or "").hostname or ""
    return settings.connected_to_cloud or host.endswith(".prefect.cloud")


def _create_artifact(section: Section) -> None:
    if section.holds_rows and _is_prefect_cloud():
        section = section.model_copy(update={"format": "markdown", "data": _WITHHELD})
    _CREATE[section.format](section.data, key=section.key, description=section.description)


def _run_names(result: Result) -> set[str]:
    """`prefect deployment run` prints the short one."""
    return {result.run, short_name(result.run)}


def name_output(result: Result, path: str, tag: str | None, store: Store) -> None:
    """Let the run's name, and its tag, stand for its main output."""
    for name in _run_names(result):
        name_run(store, name, path)
    if not path.startswith("models/"):
        add_notes(store, path, FirstRun(run=result.run, run_id=flow_run.id))
    if tag:
        result.tag = tag
        before = set_tag(store, tag, path, result.run)
        if before not in (None, path):
            log(f"The tag {tag} has moved from {before} to {path}.")
        announce_tag(store, tag)


def publish(result: Result, sections: list[Section], store: Store, inputs: dict[str, str] | None = None) -> None:
    """`inputs` says what the run started from, which a terminal has shown already."""
    paths = {name: free_report_path(store, name, flow_run.id) for name in _run_names(result)}
    result.report = f"{store.uri}/{paths[result.run]}"
    result.headline = printable(result.summary())
    facts = {"Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", **(inputs or {}), **result.facts()}
    text = bullets(facts)
    summary = Section(key="summary", description=result.headline, format="markdown", data=text)
    scores = [each for each in sections if each.key in ("metrics", "leaderboard")]
    about = summary.model_copy(update={"description": "About this run"})
    others = [each for each in sections if each not in scores]
    html = _page(result.run, result.headline, [*scores, about, *others]).encode(errors="replace")
    for path in paths.values():
        store.backend.write(path, html)
    for section in reversed(sections):  # the UI shows the newest first
        _create_artifact(section)
    # The UI gives each artifact a page, so the one that is opened first has the scores too.
    command = printable(f"prefect-finetune report {shlex.quote(result.run)} -o report.html").replace("\n", " ")
    how = f"To read the whole report, save it with this command and open the file in a browser:\n\n    {command}"
    _create_artifact(summary.model_copy(update={"data": f"{table(result.table())}\n\n{how}\n\n{text}".strip()}))
