"""Character spans as doccano, Label Studio, Prodigy and spaCy export them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from prefect_finetune.data.reader.table import as_cell
from prefect_finetune.data.studio import value_of
from prefect_finetune.formatting import quoted
from prefect_finetune.kinds.tokens.tags import Entity, cuts_a_word

_LABEL_KEYS = ("label", "labels", "type", "entity", "tag")
_FEWEST_CUT = 3
"""Fewer spans than this show no convention."""


class BadSpan(ValueError):
    """What is wrong with a span, and the remedy."""


class Counting(NamedTuple):
    """How a tool counts offsets."""

    description: str
    in_utf16: bool = False
    joins_line_ends: bool = False

    def characters(self, text: str, offset: int) -> int:
        """Return the characters that come before an offset."""
        if self.in_utf16:
            surplus = 0
            for match in re.finditer(
                "[\U00010000-\U0010ffff]", text.replace("\r\n", "\n") if self.joins_line_ends else text
            ):
                surplus += match.start() + surplus < offset
            offset -= surplus
        if self.joins_line_ends:
            for match in re.finditer("\r\n", text):
                offset += match.start() < offset
        return offset


BY_CHARACTER = Counting("in characters")
_COUNTINGS = (
    BY_CHARACTER,
    Counting("in UTF-16, where an emoji counts twice", in_utf16=True),
    Counting("with one character for a Windows line end", joins_line_ends=True),
    Counting("in UTF-16, with one character for a Windows line end", in_utf16=True, joins_line_ends=True),
)


class _Span(NamedTuple):
    start: int
    end: int
    label: str
    text: str
    """What it says that it covers, if it does."""


def spans_among(results: list[Any]) -> list[Any]:
    """Return the marked spans of a Label Studio annotation. A note or a choice about a span is no further one."""
    spans = []
    for result in results:
        value = value_of(result)
        if not isinstance(result, dict):
            spans.append(result)  # for `read_span` to explain
        elif "start" in value and value.keys() & {*_LABEL_KEYS}:
            spans.append(value)
    return spans


def _letters(text: str) -> str:
    return "".join(text.replace("\\n", "").split())  # Label Studio spells line breaks out


def _parsed(item: Any) -> _Span:
    try:
        span = item if isinstance(item, dict) else dict(zip(("start", "end", "label"), item, strict=False))
        offsets = (as_cell(span[name if name in span else f"{name}_offset"]) for name in ("start", "end"))
        start, end = (int(each.removesuffix(".0")) for each in offsets)  # as pandas writes a column that has gaps
        label = next(span[name] for name in _LABEL_KEYS if span.get(name) is not None)
        (label,) = label if isinstance(label, list) else [label]
    except (KeyError, TypeError, ValueError, OverflowError, StopIteration):
        problem = f"{quoted(as_cell(item), 80)} is no span with one label."
        raise BadSpan(f'{problem} Write it as [0, 5, "PER"], or with the keys start, end and label.') from None
    return _Span(start, end, as_cell(label).strip(), as_cell(span.get("text")))


def _placed(span: _Span, text: str, counting: Counting) -> tuple[int, int]:
    """A span that has its own text shows how it is counted."""
    for each in _COUNTINGS if span.text else [counting]:
        start = each.characters(text, span.start)
        end = each.characters(text, span.end)
        if not span.text or _letters(span.text) == _letters(text[start:end]):
            return start, end
    found = quoted(text[span.start : span.end])
    raise BadSpan(f"the span {quoted(span.text)} points at {found}. Export the text as it was marked.")


def read_span(item: Any, text: str, counting: Counting) -> Entity:
    span = _parsed(item)
    start, end = _placed(span, text, counting)
    covered = text[start:end]
    if not (0 <= start < end <= len(text) and covered.strip() and span.label):
        raise BadSpan(
            f"the span from {start} to {end} is empty, unnamed or outside the text's {len(text):,} characters. "
            "Offsets count characters from 0, and the end is not included."
        )
    return end - len(covered.lstrip()), start + len(covered.rstrip()), span.label


def _fits_words(span: _Span, text: str, counting: Counting) -> bool:
    start, end = _placed(span, text, counting)
    return 0 <= start < end <= len(text) and not (cuts_a_word(text, start) or cuts_a_word(text, end))


def counting_of(rows: Iterable[tuple[str, list[Any]]]) -> Counting:
    """Return the way of counting by which most spans cover whole words. If none will do, the spans are refused."""
    misfits = {counting: list[str]() for counting in _COUNTINGS}
    count = 0
    for text, items in rows:
        for item in items:
            with suppress(BadSpan):  # it is reported with its row
                span = _parsed(item)
                if span.text or not text:
                    continue
                count += 1
                for counting, found in misfits.items():
                    if not _fits_words(span, text, counting):
                        found.append(text[span.start : span.end])
    best = min(misfits, key=lambda counting: len(misfits[counting]))
    cut = misfits[best]
    if len(cut) >= _FEWEST_CUT and 2 * len(cut) > count:
        raise BadSpan(
            f"{len(cut):,} of its {count:,} spans cut through words, as {quoted(cut[0])} does. Offsets count "
            "characters from 0, and the end is not included. Convert them with transform=FILE.py:FUNCTION, or give "
            'each span its "text" if parts of words are meant.'
        )
    return best
