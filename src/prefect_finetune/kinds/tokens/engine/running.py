"""Each text's entities as spans of its characters, from a model and from a dictionary."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.running import EngineParts, Predictor, Scored, Scorer
from prefect_finetune.engine.session import Advance
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import chunks_of
from prefect_finetune.formatting import listed
from prefect_finetune.kinds.tokens.engine.files import TokensFiles
from prefect_finetune.kinds.tokens.engine.objective import TokensObjective
from prefect_finetune.kinds.tokens.engine.rows import Windows
from prefect_finetune.kinds.tokens.metrics import Entities, Span
from prefect_finetune.kinds.tokens.tags import words_in

_SPANS = pa.list_(
    pa.struct(
        {"start": pa.int64(), "end": pa.int64(), "label": pa.string(), "text": pa.string(), "confidence": pa.float64()}
    )
)
_MOST_WORDS = 10


class Dictionary:
    """The baseline: marking whatever was an entity in the training rows."""

    def __init__(self, rows: Iterable[tuple[str, list[Span]]], column: str) -> None:
        types = defaultdict[str, Counter[str]](Counter)
        for text, spans in rows:
            for span in spans:
                types[text[span["start"] : span["end"]]][span["label"]] += 1
        self._types = {name: counts.most_common(1)[0][0] for name, counts in types.items()}
        self._column = column

    def mark(self, text: str) -> list[Span]:
        """The longest match wins, from left to right."""
        words = words_in(text, self._column)
        found = list[Span]()
        for index, (start, _) in enumerate(words):
            ends = [end for _, end in words[index : index + _MOST_WORDS] if text[start:end] in self._types]
            if ends and (not found or start >= found[-1]["end"]):
                found.append({"start": start, "end": ends[-1], "label": self._types[text[start : ends[-1]]]})
        return found


class TokensScorer(Scorer[list[list[Span]]]):
    model: TokensObjective

    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        super().__init__(inputs, strategy)
        if unknown := sorted(set(self.info.labels or ()) - {label for _, label in self.model.tags}):
            self.session.caveat(
                "missing tags", f"The model has no tags for {listed(unknown)}, so it misses all such entities."
            )

    @property
    def amount(self) -> int:
        return sum(len(rows.lengths) for rows in self.splits.values())

    @cached_property
    def _dictionary(self) -> Dictionary:
        (column,) = self.info.text_columns
        chunks = (
            chunks_of(self.inputs.dataset / "train.parquet", [column, "label"]) if "train" in self.info.splits else ()
        )
        return Dictionary((row for chunk in chunks for row in zip(*chunk, strict=True)), column)

    def run_split(self, split: str, whose: str, advance: Advance) -> list[list[Span]]:
        rows = self.splits[split]
        return self.model.mark(self.strategy, rows, np.arange(len(rows)), advance)

    def judge(self, split: str, given: list[list[Span]], base: object) -> Scored:
        table = self.splits[split].table
        numbers, texts, truth = (table[name].to_pylist() for name in ("idx", *self.info.text_columns, "label"))
        looked_up = list(map(self._dictionary.mark, texts))
        table = table.append_column("prediction", pa.array(given, _SPANS))
        table = table.append_column("dictionary", pa.array(looked_up, table["label"].type))
        baseline = Entities.of(numbers, texts, truth, looked_up).figures() if "train" in self.info.splits else None
        return Scored(Entities.of(numbers, texts, truth, given).figures(), table, baseline)


class TokensPredictor(Predictor):
    """A long text is read in windows, so none is cut."""

    model: TokensObjective
    rows: Windows

    def __call__(self, rows: Indices) -> Any:
        marked = zip(self.rows.texts(rows), self.model.mark(self.strategy, self.rows, rows), strict=True)
        return pa.table({"prediction": pa.array([spans if text else None for text, spans in marked], _SPANS)})


ENGINE = EngineParts(TokensFiles, TokensScorer, TokensPredictor)
