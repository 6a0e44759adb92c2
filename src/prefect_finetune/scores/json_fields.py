"""JSON answers, compared with their references field by field."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

NAME = "json_fields"
Fields = dict[str, Counter[str]]
"""By path, such as `order.id`: its value as JSON. A list has one for each item, in no order."""


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        yield from ((f"{path}[]", item) for item in value or [[]])
    else:
        yield path, value


def _number(text: str) -> int | float:
    """2.0 is 2."""
    return int(float(text)) if float(text).is_integer() else float(text)


def fields_of(text: str) -> Fields | None:
    """None unless the text is a JSON object or list."""
    fields = defaultdict[str, Counter[str]](Counter)
    try:
        value = json.loads(text, parse_float=_number, parse_constant=int)
        for path, leaf in _leaves(value):
            fields[path][json.dumps(leaf, sort_keys=True, ensure_ascii=False)] += 1
    except (ValueError, RecursionError):
        return None
    return dict(fields) if isinstance(value, dict | list) else None


@dataclass
class FieldScore:
    right: int = 0
    wrong: int = 0
    missing: int = 0
    extra: int = 0
    example: tuple[str, str] | None = None
    """The first value that was wanted and not given, and what came in its place."""

    @property
    def mistakes(self) -> int:
        return self.wrong + self.missing + self.extra

    def add(self, wanted: Counter[str], given: Counter[str]) -> None:
        lacking = wanted - given
        surplus = given - wanted
        wrong = min(lacking.total(), surplus.total())
        self.right += (wanted & given).total()
        self.wrong += wrong
        self.missing += lacking.total() - wrong
        self.extra += surplus.total() - wrong
        if (lacking or surplus) and not self.example:
            self.example = next(iter(lacking), ""), next(iter(surplus), "")


def by_field(pairs: Iterable[tuple[str, str]]) -> dict[str, FieldScore]:
    """From references and outputs. An output that is no JSON lacks every field."""
    scores = defaultdict[str, FieldScore](FieldScore)
    for reference, output in pairs:
        wanted = fields_of(reference)
        if wanted is None:
            continue
        given = fields_of(output) or {}
        for path in wanted | given:
            scores[path].add(wanted.get(path, Counter()), given.get(path, Counter()))
    return scores


def json_fields(reference: str, output: str) -> float | None:
    """Return the share of the fields, wanted or given, that are right. None if the reference is no JSON."""
    scores = by_field([(reference, output)]).values()
    right = sum(each.right for each in scores)
    return right / (right + sum(each.mistakes for each in scores)) if scores else None
