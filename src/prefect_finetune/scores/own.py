"""The metrics that a user asks for. Each turns a model's stored outputs into outcomes, for intervals and the gate."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from decimal import Decimal
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy  # which loads scipy.sparse on first use

from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import show_value
from prefect_finetune.keys import digest
from prefect_finetune.scores.functions import Function, explaining, load_evaluate_module, load_function
from prefect_finetune.scores.judge import Judge
from prefect_finetune.scores.outcomes import Array, Outcomes, Outputs, WeightedMean
from prefect_finetune.scores.overlap import NGrams, chrf_counts

_MODULE_NAME = re.compile(r"(?P<module>\w+)(\.(?!py$)(?P<score>\w+))?")
"""Without an owner, so that only the library's own code is fetched and run."""
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")


def exact_match(reference: str, output: str) -> bool:
    return reference.strip() == output.strip()


def _final_number(text: str) -> Decimal | None:
    """`$1,200.00` is 1200."""
    plain = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("-$", "-")
    numbers = _NUMBER.findall(plain)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def last_number(reference: str, output: str) -> bool:
    given = _final_number(output)
    return given is not None and given == _final_number(reference)


def valid_json(reference: str, output: str) -> bool:
    try:
        json.loads(output, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return True


_OF_EACH_ROW: dict[str, Callable[[str, str], Any]] = {
    "exact_match": exact_match,
    "last_number": last_number,
    "valid_json": valid_json,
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
        return np.array([self.metric.call(each) for each in drawn], dtype=float)

    def row_scores(self, metric: str) -> Array:
        return np.zeros(len(self.rows))


@dataclass(frozen=True)
class Metric:
    name: str
    function: Function
    source: str
    """A digest of all that decides its values."""
    takes_numbers: bool = False
    """Whether it gets classes by their number."""
    limit: Callable[[], AbstractContextManager[None]] = nullcontext
    """Of its time."""
    examples: dict[str, tuple[str, Any, Any]] = field(default_factory=dict, compare=False)

    def call(self, examples: list[tuple[str, Any, Any]]) -> Any:
        with self.limit(), explaining(self.name):
            values = np.asarray(self.function(*map(list, zip(*examples, strict=True))), dtype=float)
        if values.shape[:1] not in ((), (len(examples),)) or (values.ndim > 1 and self.name != "chrf"):
            raise InputError(f"metrics: {self.name} must give one number, or one for each row. Mend it.")
        return values.tolist()

    def outcomes(self, outputs: Outputs) -> Outcomes:
        rows, texts = outputs.rows, outputs.texts
        ones = [1] * len(rows)
        given = outputs.numbered if self.takes_numbers else outputs.plain
        examples = list(zip(texts, map(given, outputs.truth), map(given, outputs.guess), strict=True))
        values = self.call(examples) if examples else []
        if isinstance(values, list):
            outcomes = (NGrams if self.name == "chrf" else WeightedMean)(rows, texts, ones, values)
            return outcomes.only({row for row, value in zip(rows, values, strict=True) if not np.isnan(value).any()})
        keys = list(map(digest, examples))
        self.examples.update(zip(keys, examples, strict=True))
        places = {key: place for place, key in enumerate(self.examples)}
        return _Whole(rows, texts, ones, [places[key] for key in keys], self)


def _each_row(function: Callable[[str, str], Any], inputs: list[str], references: list[Any], outputs: list[Any]) -> Any:
    return list(map(function, map(show_value, references), map(show_value, outputs)))


def load_metric(spec: str, folder: Path, judge: Judge | None) -> Metric:
    """`spec` is a built-in name, MODULE:FUNCTION, or the path or the name of an `evaluate` module."""
    path = folder / Path(spec).expanduser()
    name = spec.lower().replace("-", "_")
    if name in _OF_EACH_ROW:
        return Metric(name, partial(_each_row, _OF_EACH_ROW[name]), name)
    if name == "judge" and judge:
        return Metric(name, judge, judge.source)
    if ":" in spec:
        return Metric(spec.rpartition(":")[2], *load_function(spec, folder))
    script = path / f"{path.name}.py" if path.is_dir() else path
    if script.is_file():
        return Metric(script.stem, *load_evaluate_module(str(script), script.stem))
    cause = ""
    built_in = [*_OF_EACH_ROW, "judge"]
    match = _MODULE_NAME.fullmatch(spec)
    if match and not get_close_matches(name, built_in, cutoff=0.85):
        name = match["score"] or match["module"]
        try:
            return Metric(name, *load_evaluate_module(match["module"], name))
        except InputError as error:
            cause = f" As a module's name: {str(error).removeprefix('metrics: ')}"
    raise InputError(
        f'metrics: "{spec}" is not built in, nor MODULE:FUNCTION, nor an evaluate module. '
        f"{suggest(spec, built_in)}{cause}"
    )
