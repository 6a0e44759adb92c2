"""The metrics that a user asks for. Each turns a model's stored outputs into outcomes, for intervals and the gate."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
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
from prefect_finetune.scores.json_fields import json_fields
from prefect_finetune.scores.judge import Judge
from prefect_finetune.scores.outcomes import Array, Outcomes, Outputs, WeightedMean
from prefect_finetune.scores.overlap import NGrams, chrf_counts

_MODULE_NAME = re.compile(r"(?P<module>\w+)(\.(?!py$)(?P<score>\w+))?")
"""Without an owner, so that only the library's own code is fetched and run."""
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")

NO_OUTCOMES = WeightedMean([], [], [], [])
Example = tuple[str, Any, Any]
"""A row's input, reference and output."""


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


BUILT_IN: dict[str, Callable[[str, str], Any]] = {
    "exact_match": exact_match,
    "last_number": last_number,
    "valid_json": valid_json,
    "json_fields": json_fields,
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
        return np.array([self.metric.numbers(each).get(self.metric.name) for each in drawn], dtype=float)

    def row_scores(self, metric: str) -> Array:
        return np.zeros(len(self.rows))


def _by_name(given: Any, usual: str) -> Mapping[Any, Any]:
    """A function may name its numbers once, or for each row."""
    if isinstance(given, Mapping):
        return given
    if not (isinstance(given, list | tuple) and any(isinstance(each, Mapping) for each in given)):
        return {usual: given}
    rows: list[Any] = [{} if each is None else each for each in given]
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


@dataclass(frozen=True)
class Metric:
    name: str
    """That of its function, or of one of the numbers that the function names."""
    function: Function
    source: str
    """A digest of all that decides its values."""
    takes_numbers: bool = False
    """Whether it gets classes by their number."""
    limit: Callable[[], AbstractContextManager[None]] = nullcontext
    """Of its time."""
    parameter: str = "metrics"
    examples: dict[str, Example] = field(default_factory=dict, compare=False)

    @property
    def is_built_in(self) -> bool:
        return self.source in BUILT_IN

    def numbers(self, examples: list[Example]) -> dict[str, Any]:
        """Return, for each name, a number or a list of them. A row without one has NaN."""
        with self.limit(), explaining(self.name, self.parameter):
            given = self.function(*map(list, zip(*examples, strict=True)))
            named = {str(name): np.asarray(each, dtype=float) for name, each in _by_name(given, self.name).items()}
        for values in named.values():
            if values.shape[:1] not in ((), (len(examples),)) or (values.ndim > 1 and self.source != "chrf"):
                raise InputError(f"{self.parameter}: {self.name} must give one number, or one for each row. Mend it.")
        return {name: values.tolist() for name, values in named.items()}

    def named_outcomes(self, outputs: Outputs) -> dict[str, Outcomes]:
        """Call the function once, and return the outcomes of each number that it names."""
        given = outputs.numbered if self.takes_numbers else outputs.plain
        examples = list(zip(outputs.texts, map(given, outputs.truth), map(given, outputs.guess), strict=True))
        named = self.numbers(examples) if examples else {self.name: []}
        return {name: self._outcomes(name, outputs, examples, values) for name, values in named.items()}

    def _outcomes(self, name: str, outputs: Outputs, examples: list[Example], values: Any) -> Outcomes:
        rows, texts = outputs.rows, outputs.texts
        ones = [1] * len(rows)
        if isinstance(values, list):
            outcomes = (NGrams if self.source == "chrf" else WeightedMean)(rows, texts, ones, values)
            return outcomes.only({row for row, value in zip(rows, values, strict=True) if not np.isnan(value).any()})
        keys = list(map(digest, examples))
        self.examples.update(zip(keys, examples, strict=True))
        places = {key: place for place, key in enumerate(self.examples)}
        return _Whole(rows, texts, ones, [places[key] for key in keys], replace(self, name=name))

    def outcomes(self, outputs: Outputs) -> Outcomes:
        return self.named_outcomes(outputs).get(self.name, NO_OUTCOMES)

    def row_scores(self, outputs: Outputs) -> dict[str, Array]:
        """Return how well each row went, by name. The rows must be numbered from 0."""
        scores = {}
        for name, outcomes in self.named_outcomes(outputs).items():
            if isinstance(outcomes, _Whole):
                raise InputError(f"{self.parameter}: {name} must give a list, with a number for each answer. Mend it.")
            scores[name] = np.full(len(outputs.rows), np.nan)
            if outcomes.rows:
                scores[name][outcomes.rows] = outcomes.row_scores(name)
        return scores


def _each_row(name: str, inputs: list[str], references: list[Any], outputs: list[Any]) -> list[Any]:
    """A row that has no reference gets no number, unless the metric needs none."""
    texts = ["" if each is None else show_value(each) for each in references]
    scores = map(BUILT_IN[name], texts, map(show_value, outputs))
    if name == "valid_json":
        return list(scores)
    pairs = zip(scores, references, strict=True)
    return [np.full(np.shape(score), np.nan) if reference is None else score for score, reference in pairs]


def built_in_name(spec: str) -> str | None:
    name = spec.lower().replace("-", "_")
    return name if name in BUILT_IN else None


def load_metric(spec: str, folder: Path, judge: Judge | None, parameter: str = "metrics") -> Metric:
    """`spec` is a built-in name, MODULE:FUNCTION, or the path or the name of an `evaluate` module."""
    path = folder / Path(spec).expanduser()
    if name := built_in_name(spec):
        return Metric(name, partial(_each_row, name), name, parameter=parameter)
    name = spec.lower()
    if name == "judge" and judge:
        return Metric(name, judge, judge.source)
    if ":" in spec:
        return Metric(spec.rpartition(":")[2], *load_function(spec, folder, parameter), parameter=parameter)
    script = path / f"{path.name}.py" if path.is_dir() else path
    if script.is_file():
        return Metric(script.stem, *load_evaluate_module(str(script), script.stem))
    cause = ""
    built_in = [*BUILT_IN, "judge"]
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
