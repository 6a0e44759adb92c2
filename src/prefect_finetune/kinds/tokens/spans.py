"""Character spans as doccano, Label Studio and Prodigy export them."""

from typing import Any

from prefect_finetune.data.reader.table import as_cell
from prefect_finetune.formatting import quoted
from prefect_finetune.kinds.tokens.tags import Entity


class BadSpan(ValueError):
    """What is wrong with a span, and the remedy."""


def annotations_in(items: list[Any]) -> list[list[Any]]:
    """Return the spans of each annotator of a Label Studio task, the ground truth first."""
    kept = [each for each in items if isinstance(each, dict) and not each.get("was_cancelled")]
    results = (each.get("result") or () for each in sorted(kept, key=lambda each: not each.get("ground_truth")))
    return [[each["value"] for each in result if "start" in (each.get("value") or ())] for result in results]


def _letters(text: str) -> str:
    return "".join(text.replace("\\n", "").split())  # Label Studio spells line breaks out


def _from_utf16(text: str, offset: int) -> int:
    return len(text.encode("utf-16-le")[: 2 * offset].decode("utf-16-le", "ignore"))


def read_span(item: Any, text: str) -> Entity:
    try:
        span = item if isinstance(item, dict) else dict(zip(("start", "end", "label"), item, strict=False))
        start, end = (int(span[name if name in span else f"{name}_offset"]) for name in ("start", "end"))
        label = next(span[name] for name in ("label", "labels", "type", "entity", "tag") if span.get(name) is not None)
        (label,) = label if isinstance(label, list) else [label]
    except (KeyError, TypeError, ValueError, StopIteration):
        problem = f"{quoted(as_cell(item), 80)} is no span with one label."
        raise BadSpan(f'{problem} Write it as [0, 5, "PER"], or with the keys start, end and label.') from None
    own = span.get("text")
    if own and _letters(as_cell(own)) != _letters(text[start:end]):
        found = text[start:end]
        start = _from_utf16(text, start)
        end = _from_utf16(text, end)  # as browsers count
        if _letters(as_cell(own)) != _letters(text[start:end]):
            raise BadSpan(
                f"the span {quoted(as_cell(own))} points at {quoted(found)}. Export the text as it was marked."
            )
    covered = text[start:end]
    if not (0 <= start < end <= len(text) and covered.strip() and as_cell(label).strip()):
        raise BadSpan(
            f"the span from {start} to {end} is empty, unnamed or outside the text's {len(text):,} characters. "
            "Offsets count characters from 0, and the end is not included."
        )
    return end - len(covered.lstrip()), start + len(covered.rstrip()), as_cell(label).strip()
