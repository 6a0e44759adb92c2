"""A run's report as an HTML page that needs nothing else."""

from html import escape

from prefect_finetune.formatting import table
from prefect_finetune.spec.records import Section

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


def page(title: str, headline: str, sections: list[Section]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n"
        f"<h1>{escape(title)}</h1>\n<p>{escape(headline)}</p>\n{''.join(map(_html, sections))}</html>\n"
    )
