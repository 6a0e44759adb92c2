"""Numbers and values as people read them, and Markdown in which users' text stays text."""

import base64
import io
import json
import re
import shlex
import warnings
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from prefect_finetune.errors import printable, redacted


def describe_seconds(seconds: float | None) -> str:
    return "unknown" if seconds is None else str(timedelta(seconds=round(seconds)))


def describe_dollars(dollars: float | None) -> str:
    if dollars is None:
        return "unknown"
    return f"${dollars:,.3f}" if 0 < dollars < 0.1 else f"${dollars:,.2f}"


def describe_mib(mib: int | None) -> str:
    if mib is None:
        return ""
    if mib < 1000:
        return f"{mib} MiB"
    return f"{mib / 1024:.3g} GiB" if mib < 102400 else f"{mib / 1024:,.0f} GiB"


def describe_bytes(count: int) -> str:
    return describe_mib(count // 2**20) if count >= 2**20 else f"{count / 1024:.0f} KiB"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def describe_rows(rows_by_split: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in rows_by_split.items())


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}..."


def quoted(text: str, most: int = 40) -> str:
    return json.dumps(shorten(text, most), ensure_ascii=False)


def listed(texts: list[str], most: int = 12) -> str:
    return ", ".join(map(quoted, texts[:most])) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def show_value(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def show_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={show_value(value)}" for name, value in values.items())


def redacted_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: redacted_json(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(redacted_json, value))
    return redacted(value) if isinstance(value, str) else value


def run_command(deployment: str, values: Mapping[str, Any]) -> str:
    words = ["prefect-finetune", "run", deployment]
    for name, value in values.items():
        is_read_as_written = isinstance(value, str) and parse_value(value) == value
        text = value if is_read_as_written else json.dumps(value, ensure_ascii=False)
        words += ["-p", redacted(f"{name}={text}")]
    return shlex.join(words)


def describe_figure(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def describe_interval(ends: Sequence[float] | None, signed: bool = False) -> str:
    return " to ".join(f"{end:+.3f}" if signed else f"{end:.3f}" for end in ends or ())


def describe_figures(figures: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {describe_figure(value)}" for name, value in figures.items())


def literal(text: str) -> str:
    # Colons, dots and at signs too, or an address would become a link.
    return re.sub(
        r"([\\`*_\[\]<>|~&#!$@]|:(?=/)|(?<=www)\.)", r"\\\1", printable(" ".join(text.split())), flags=re.IGNORECASE
    )


def filled(lines: Mapping[str, str | None]) -> dict[str, str]:
    """Return the facts that have something to say."""
    return {title: text for title, text in lines.items() if text}


def bullets(lines: dict[str, str]) -> str:
    return "\n".join(f"- **{name}:** {literal(text)}" for name, text in lines.items())


def table(rows: list[dict[str, str]]) -> str:
    if not rows:
        return ""
    lines = [map(literal, rows[0]), ["---"] * len(rows[0]), *(map(literal, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def png_url(figure: Any) -> str:
    """Return a matplotlib figure as a data URL, which the Prefect UI can show without reading the store."""
    image = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
        figure.savefig(image, format="png")
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
