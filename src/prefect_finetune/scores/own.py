"""The metrics that a user asks for. Each turns a model's stored outputs into outcomes, for intervals and the gate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy  # which loads scipy.sparse on first use

from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import show_value
from prefect_finetune.keys import digest
from prefect_finetune.scores import answers
from prefect_finetune.scores.functions import Function, explaining, load_evaluate_module, load_function
from prefect_finetune.scores.judge import Judge
from prefect_finetune.scores.outcomes import Array, Outcomes, Outputs, WeightedMean
from prefect_finetune.scores.overlap import NGrams, chrf_counts

_OF_EACH_ROW: dict[str, Callable[[str, str], Any]] = {
    "exact_match": answers.exact_match,
    "last_number": answers.last_number,
    "valid_json": answers.valid_json,
    "chrf": chrf_counts,
}


@dataclass(frozen=True)
class _Whole(Outcomes):
    """Of a function that gives one number for all rows, and so is called for each resample.

    A row's `guess` is its place in `examples`, which all models share. Its terms count how often each is drawn.
    """

    most_draws = 1000
    metric: "Metric"

    def terms(self, metric: str, models: Sequence[Self]) -> Any:
        return scipy.sparse.eye_array(len(self.metric.examples), format="csr")[self.guess]

    def value(self, metric: str, sums: Array) -> Array:
        examples = list(self.metric.examples.values())
        drawn = ([examples[place] for place in np.arange(len(line)).repeat(line.round().astype(int))] for line in sums)
        return np.nan_to_num([self.metric.call(each) for each in drawn])

    def row_scores(self, metric: str) -> Array:
        return np.zeros(len(self.rows))

    def is_defined(self, metric: str) -> bool:
        examples = list(self.metric.examples.values())
        return bool(self.rows) and math.isfinite(self.metric.call([examples[place] for place in self.guess]))


@dataclass(frozen=True)
class Metric:
    name: str
    function: Function
    source: str
    """A digest of all that decides its values."""
    examples: dict[str, tuple[str, Any, Any]] = field(default_factory=dict, compare=False)

    def call(self, examples: list[tuple[str, Any, Any]]) -> Any:
        with explaining(self.name):
            values = np.asarray(self.function(*map(list, zip(*examples, strict=True))), dtype=float)
        if values.shape[:1] not in ((), (len(examples),)) or (values.ndim > 1 and self.name != "chrf"):
            raise InputError(f"metrics: {self.name} must give one number, or one for each row. Mend it.")
        return values.tolist()

    def outcomes(self, outputs: Outputs) -> Outcomes:
        rows, texts, ones = outputs.rows, outputs.texts, [1] * len(outputs.rows)
        examples = list(zip(texts, map(outputs.plain, outputs.truth), map(outputs.plain, outputs.guess), strict=True))
        if isinstance(values := self.call(examples) if examples else [], list):
            return (NGrams if self.name == "chrf" else WeightedMean)(rows, texts, ones, values)
        self.examples.update(zip(keys := list(map(digest, examples)), examples, strict=True))
        places = {key: place for place, key in enumerate(self.examples)}
        return _Whole(rows, texts, ones, [places[key] for key in keys], self)


def _each_row(function: Callable[[str, str], Any], inputs: list[str], references: list[Any], outputs: list[Any]) -> Any:
    return list(map(function, map(show_value, references), map(show_value, outputs)))


def load_metric(spec: str, folder: Path, judge: Judge) -> Metric:
    """`spec` is a built-in name, MODULE:FUNCTION, or the path of an `evaluate` module."""
    path = folder / Path(spec).expanduser()
    if (name := spec.lower().replace("-", "_")) in _OF_EACH_ROW:
        return Metric(name, partial(_each_row, _OF_EACH_ROW[name]), name)
    if name == "judge":
        return Metric(name, judge, digest(judge.options.model_dump(exclude={"metrics"})))
    if ":" in spec:
        return Metric(spec.rpartition(":")[2], *load_function(spec, folder))
    if (script := path / f"{path.name}.py" if path.is_dir() else path).is_file():
        return Metric(script.stem, *load_evaluate_module(script))
    raise InputError(
        f'metrics: "{spec}" is not built in, nor MODULE:FUNCTION, nor the path of an evaluate module. '
        + suggest(spec, [*_OF_EACH_ROW, "judge"])
    )
