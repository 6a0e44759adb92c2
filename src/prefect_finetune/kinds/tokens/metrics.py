"""An entity is right if its type and both its ends are, as in seqeval."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NotRequired, Self, TypedDict

import numpy as np

from prefect_finetune.scores.outcomes import Array, Outcomes, ratio
from prefect_finetune.spec.references import Figures

METRICS = ("f1", "precision", "recall")


class Span(TypedDict):
    """An entity, by its text's characters. One that a model has marked has the last two too."""

    start: int
    end: int
    label: str
    text: NotRequired[str]
    confidence: NotRequired[float]


def _value(metric: str, sums: Array) -> Array:
    right, given, wanted = sums.T
    whole = {"precision": given, "recall": wanted, "f1": (given + wanted) / 2}[metric]
    return ratio(right, whole)


def _figures(sums: list[int]) -> Figures:
    values = {name: float(_value(name, np.array([sums], dtype=float))[0]) for name in METRICS}
    return {name: None if math.isnan(value) else value for name, value in values.items()}


class Entities(Outcomes):
    """A row's `truth` and `guess` are tuples of entities, each a start, an end, a type and its text."""

    sure_metric = "f1"

    @classmethod
    def of(cls, rows: list[int], texts: list[str], truth: list[list[Span]], guess: list[list[Span]]) -> Self:
        def entities(text: str, spans: list[Span]) -> tuple[Any, ...]:
            return tuple(
                (each["start"], each["end"], each["label"], text[each["start"] : each["end"]]) for each in spans
            )

        return cls(rows, texts, list(map(entities, texts, truth)), list(map(entities, texts, guess)))

    def relabelled(self, rename: Callable[[str], str | None]) -> Self:
        def renamed(entities: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple((start, end, rename(label), text) for start, end, label, text in entities if rename(label))

        return replace(self, guess=list(map(renamed, self.guess)))

    def terms(self, metric: str, models: Sequence[Self]) -> Array:
        pairs = zip(self.truth, self.guess, strict=True)
        return np.array([(len({*truth} & {*guess}), len(guess), len(truth)) for truth, guess in pairs], dtype=float)

    def value(self, metric: str, sums: Array) -> Array:
        return _value(metric, sums)

    def row_scores(self, metric: str) -> Array:
        """Minus the entities that were missed or made up."""
        return np.asarray(self.terms(metric, []) @ [2, -1, -1])

    def plain(self, value: Any) -> list[Span]:
        return [Span(start=start, end=end, label=label, text=text) for start, end, label, text in value]

    def describe(self, value: Any) -> str:
        return ", ".join(f"{text} ({label})" for *_, label, text in value) or "none"

    def figures(self) -> Figures:
        return {"rows": len(self.rows)} | {name: self.score(name) for name in METRICS}

    def by_type(self) -> dict[str, Figures]:
        both = ({*truth} & {*guess} for truth, guess in zip(self.truth, self.guess, strict=True))
        counts = [Counter(entity[2] for row in rows for entity in row) for rows in (both, self.guess, self.truth)]
        return {
            label: {"entities": counts[2][label]} | _figures([each[label] for each in counts])
            for label in sorted(counts[1] | counts[2])
        }
