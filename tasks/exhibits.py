"""What a run shows to people, once as artifacts in the Prefect UI and once as a page that needs nothing else."""

from collections.abc import Callable
from html import escape
from typing import Any, Literal

from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact

from prefect_finetune.lineage.markdown import table
from prefect_finetune.spec.references import Record

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 2.2rem 0 .6rem; border-bottom: 1px solid #d5d9e0 }
section { overflow-wrap: break-word; overflow-x: auto } img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: left; vertical-align: top } tbody tr:nth-child(odd) { background: #f3f5f8 }
"""
# Rows are users' text. They are escaped, and this keeps the page from loading or running anything besides.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Exhibit(Record):
    key: str
    description: str
    kind: Literal["markdown", "table", "image"]
    data: Any


_CREATE: dict[str, Callable[..., object]] = {
    "markdown": create_markdown_artifact,
    "table": create_table_artifact,
    "image": create_image_artifact,
}


def publish(exhibit: Exhibit) -> None:
    _CREATE[exhibit.kind](exhibit.data, key=exhibit.key, description=exhibit.description)


def _section(exhibit: Exhibit) -> str:
    from markdown_it import MarkdownIt

    if exhibit.kind == "image":
        body = f'<img alt="{escape(exhibit.description)}" src="{escape(exhibit.data)}">'
    else:
        text = table(exhibit.data) if exhibit.kind == "table" else exhibit.data
        body = MarkdownIt("js-default").render(text)  # with tables, and without raw HTML
    return f'<section id="{escape(exhibit.key)}"><h2>{escape(exhibit.description)}</h2>\n{body}</section>\n'


def page(title: str, exhibits: list[Exhibit]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n"
        f"<h1>{escape(title)}</h1>\n{''.join(map(_section, exhibits))}</html>\n"
    )
