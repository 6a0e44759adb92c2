"""What the engine asks of a kind of training in order to score a stored model, and to run one over rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.files import ModelFiles
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.sampling import Prompt
from prefect_finetune.engine.session import Advance
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.spec.parameters import Predicting, Scoring
from prefect_finetune.spec.references import Figures

Given = TypeVar("Given")


class _Running(ABC):
    """A stored model on its devices, with the rows to run it over. Every rank must make one."""

    files: Any
    model: Any
    """A subclass narrows both to its own kind's."""

    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        self.inputs = inputs
        self.strategy = strategy
        self.session = inputs.session
        self.info = inputs.job.dataset.info
        self.files = inputs.files
        self.files.require_fit(inputs.job)
        self.model = inputs.files.for_running(inputs.job, inputs.max_length, strategy)
        self.splits = {split: inputs.rows(split) for split in self.info.held_out}


class Scored(NamedTuple):
    figures: Figures | None
    """None for a split without labels."""
    table: Any
    """What to keep of each row, as an Arrow table, or None."""
    baseline: Figures | None = None
    """The figures of a rival that needs no model, for a kind that is not scored beside its base."""


class Scorer(_Running, Generic[Given]):
    """`Given` is what a model gives for one split."""

    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        super().__init__(inputs, strategy)
        self.scoring = inputs.job.options.part(Scoring)

    @property
    def amount(self) -> int:
        """What `run` counts up to with `advance`."""
        return sum(map(len, self.splits.values()))

    def run(self, whose: str, advance: Advance) -> dict[str, Given]:
        """Run the network over every split. Every rank must call this. `whose` names it in messages."""
        self.model.enable_packing(self.strategy, self.splits.values(), self.session)
        return {split: self.run_split(split, whose, advance) for split in self.splits}

    @abstractmethod
    def run_split(self, split: str, whose: str, advance: Advance) -> Given: ...

    @abstractmethod
    def judge(self, split: str, given: Given, base: Given | None) -> Scored:
        """Score what the model gave, or what its base did. The first rank alone calls this."""

    def write_extras(self, own: dict[str, Given], base: dict[str, Given], output: Path) -> None:
        """Write what else its report needs, once every split has been judged."""


class Predictor(_Running):
    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        super().__init__(inputs, strategy)
        self.options = inputs.job.options.part(Predicting)
        self.rows = self.splits["test"]
        self.model.enable_packing(strategy, [self.rows], self.session)

    @property
    def shard_rows(self) -> int:
        """For each rank."""
        return 4096

    @property
    def was_cut(self) -> NDArray[np.bool_]:
        """For each row, whether the model reads only its start."""
        return np.asarray(self.rows.was_cut)

    @abstractmethod
    def __call__(self, rows: Indices) -> Any:
        """Return a table with `options.samples` outputs for each row, in their order. Every rank must call this."""


class Writer(Predictor):
    """A predictor whose model writes text."""

    columns = pa.schema({"sample": pa.int64(), "prediction": pa.large_string(), "finish_reason": pa.string()})

    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        super().__init__(inputs, strategy)
        self.tokens: list[tuple[int, int]] = []
        """Those read and those written for each answer of the latest call."""

    @property
    def shard_rows(self) -> int:
        answers = 1024 if self.strategy.device.type == "cuda" else 64
        return max(1, answers // self.options.samples)

    @abstractmethod
    def write(self, prompts: list[Prompt]) -> Iterable[dict[str, Any]]:
        """Return the cells of each answer by column, and under `tokens` its length if that is known."""

    def why_unanswered(self, row: int) -> str:
        return "no_prompt"

    def __call__(self, rows: Indices) -> Any:
        samples = range(self.options.samples)
        prompts = [Prompt(self.rows.row(row).tolist(), row, sample) for row in rows.tolist() for sample in samples]
        written = iter(self.write([prompt for prompt in prompts if prompt.tokens]))
        lines = []
        self.tokens = []
        for prompt in prompts:
            cells = next(written) if prompt.tokens else {"finish_reason": self.why_unanswered(prompt.row)}
            self.tokens.append((len(prompt.tokens), int(cells.get("tokens", 0))))
            lines.append([prompt.sample, *map(cells.get, self.columns.names[1:])])
        return pa.table(list(map(list, zip(*lines, strict=True))), schema=self.columns)


class EngineParts(NamedTuple):
    files: type[ModelFiles[Any]]
    """It opens a model, tokenises rows and builds the objective."""
    scorer: type[Scorer[Any]]
    predictor: type[Predictor]
