"""Markdown in which users' text stays text."""

import re

from prefect_finetune.errors import printable


def literal(text: str) -> str:
    # Colons, dots and at signs too, or an address would become a link.
    return re.sub(
        r"([\\`*_\[\]<>|~&#!$@]|:(?=/)|(?<=www)\.)", r"\\\1", printable(" ".join(text.split())), flags=re.IGNORECASE
    )


def bullets(lines: dict[str, str]) -> str:
    return "\n".join(f"- **{name}:** {literal(text)}" for name, text in lines.items())


def table(rows: list[dict[str, str]]) -> str:
    lines = (
        [map(literal, rows[0]), ["---"] * len(rows[0]), *(map(literal, row.values()) for row in rows)] if rows else []
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
