"""The small JSON values that tasks return and pass to each other."""

import re
from itertools import chain, count
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

DATASET_FILE = "dataset.json"
TRAINING_FILE = "training.json"
ADAPTER_CONFIG = "adapter_config.json"
INPUT_FILE = "input.arrow"
"""The rows to predict, with all their columns."""
PREDICTIONS_FILE = "predictions.parquet"

Figures = dict[str, int | float | None]
Scores = dict[str, Figures]
"""Split name -> figure name -> value. An undefined figure, such as a constant's correlation, is None."""
Intervals = dict[str, dict[str, list[float] | None]]
"""Split name -> metric -> the ends of its 95% confidence interval."""

_ERRORS = {"loss", "perplexity", "rmse", "mae", "mse", "mape", "smape", "mase", "brier_score", "kl"}
_TEXT_ERRORS = {"wer", "cer", "ter", "cer_score", "charcut_mt"}


def direction(metric: str) -> int:
    """1 where higher is better, and -1 where lower is."""
    return -1 if metric in _ERRORS | _TEXT_ERRORS or metric.endswith(("_error", "_loss")) else 1


def plain_label(name: str) -> str:
    """Return what is the same in all spellings of a class's name."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


class Record(BaseModel):
    """Stored with artifacts, so fields added by a later version are ignored rather than refused."""

    # A field's alias is its name in JSON.
    model_config = ConfigDict(
        frozen=True, protected_namespaces=(), defer_build=True, validate_by_name=True, serialize_by_alias=True
    )

    def as_json(self) -> dict[str, Any]:
        """Return it without the fields that it was not given."""
        return self.model_dump(exclude_unset=True)


class Lead(Record):
    """A baseline's score, and the model's paired difference from it."""

    score: float | None
    difference: float | None = None
    interval: list[float] | None = None


Rivals = dict[str, dict[str, Lead]]
"""By split and metric."""
PROBE = "probe"
"""The title of a linear model on the frozen base."""
TEACHER = "teacher"
"""That of the model that has labelled the training rows."""


class OwnScore(Record):
    """A user's own metric on one split."""

    rows: int
    score: float | None
    interval: list[float] | None
    baseline: Lead | None


class DatasetSchema(Record):
    """What a dataset asks of a model."""

    task: str
    text_columns: list[str]
    labels: list[str] | None
    """Class names by index; None for a regression."""
    multi_label: bool = False
    metrics: list[str]
    """The headline metric comes first."""
    rare_label: str | None = Field(None, exclude_if=lambda label: label is None)
    """Of two classes, the one whose F1 is meant. Without it, that is the second."""
    thresholds: list[float] | None = Field(None, exclude=True)
    """The probability from which a model gives each of several labels. It is the model's, so no dataset stores it."""


class Split(Record):
    rows: int
    labelled: int


class DatasetInfo(DatasetSchema):
    """Each split is `<name>.parquet`: the text columns, `label` (null where unknown) and `idx`."""

    splits: dict[str, Split]

    @property
    def rows(self) -> int:
        return sum(split.rows for split in self.splits.values())

    @property
    def split_rows(self) -> dict[str, int]:
        return {name: split.rows for name, split in self.splits.items()}

    @property
    def held_out(self) -> list[str]:
        return [name for name in self.splits if name != "train"]

    @property
    def validation(self) -> list[str]:
        return [name for name in self.held_out if name.startswith("validation") and self.splits[name].labelled]

    @property
    def decision_split(self) -> str | None:
        """The split that decides between models."""
        labelled = [name for name in self.held_out if self.splits[name].labelled]
        return next(iter(self.validation or labelled), None)


class Training(Record):
    steps: int
    world_size: int
    device: str
    device_name: str
    strategy: str
    precision: str
    emulated: bool
    seconds: float
    resumed_from_step: int | None
    max_length: int
    nodes: int = 1
    offload: str = "none"
    gradient_checkpointing: bool = False
    padding_free: bool = False
    trained_parameters: int | None = None
    estimated_memory_mib: int | None = None
    peak_memory_mib: int | None = None
    """Of the process, or the GPU, that used most."""
    set_aside_rows: int | None = None
    kept_step: int | None = None
    """With keep=best, the step whose weights are stored."""
    skipped_steps: int | None = None
    """Those whose gradient was not finite, if any. In fp16 a few are usual."""

    @property
    def hardware(self) -> str:
        device = "emulated GPU (a rehearsal on CPU processes)" if self.emulated else self.device_name
        nodes = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{self.world_size} x {device}{nodes} in {self.precision}"


class Reference(Record):
    id: str
    uri: str
    cached: bool = False

    def brief(self) -> dict[str, Any]:
        return self.model_dump(include=set(Reference.model_fields))


class DatasetRef(Reference):
    info: DatasetInfo
    source: str = ""
    """Where this run read it from. Other files may have given the same rows before."""
    other_columns: str | None = None
    """The key under which the store has the scored rows' other columns."""
    lines: str | None = None
    """The key under which it has each row's file and line."""
    left_out: dict[str, int] = Field(default_factory=dict)
    """Rows per split that are not scored, since the model would know them from training."""
    text_columns: list[str] | None = None
    """The names that its texts had in the user's file."""
    was_split: bool = False
    """Whether this run chose the rows that are held out."""


class ModelRef(Reference):
    training: Training


class EvaluationRef(Reference):
    metrics: Scores
    baseline: Scores
    """The same for a language model's base; else for always giving the most common training label, or the mean."""
    predictions: dict[str, int]
    """Rows per split, labelled or not."""
    precision: str = "fp32"
    rows_left_out: dict[str, int] = Field(default_factory=dict)
    """Per split, those that the model knew from training."""
    findings: dict[str, str] = Field(default_factory=dict)
    """What to know beside the scores, by the name of the check that found it."""
    warnings: dict[str, str] = Field(default_factory=dict)
    """What is wrong with the model, by a few words for a headline."""


class Shift(Record):
    """How new rows differ from the scored ones in one respect."""

    detected: bool
    gap: float
    """The share of the rows that would have to change for the two to agree, at least."""
    p_value: float
    scored: dict[str, float]
    """The share of the rows in each class, or from each value on."""
    new: dict[str, float]


class Drift(Record):
    detected: bool
    rows: int
    scored_rows: int
    """Both count the distinct texts that were compared."""
    class_mix: Shift | None = None
    confidence: Shift | None = None
    distance: Shift
    """To the nearest training rows."""

    @property
    def shifts(self) -> dict[str, Shift]:
        named = {"class mix": self.class_mix, "confidence": self.confidence, "distance": self.distance}
        return {name: shift for name, shift in named.items() if shift}


class PredictionsRef(Reference):
    rows: int
    input_rows: int
    unanswered: int
    precision: str
    resumed_from_row: int | None = None
    cut: int = 0
    """Rows of which the model read only the start."""
    drift: Drift | None = Field(None, exclude_if=lambda drift: drift is None)


class ModelSource(Record):
    """A model to start from or to score, pinned to its content."""

    origin: Literal["hub", "folder", "stored"] = Field(alias="kind")
    name: str
    version: str
    """A Hub commit, a digest of the folder's files, or an artifact's id."""
    trust_remote_code: bool = False
    artifact: str | None = None
    """Where the store holds its files, if it does: `models/<id>` or `bases/<id>`."""
    folder: str | None = None
    """Where this machine holds its files, if it does."""
    max_length: int | None = None
    """The length that a stored model was trained with."""
    base: "ModelSource | None" = None
    """What a stored adapter or language model was trained from."""
    adapter: bool = False
    quantize: str = "none"


def free_names(names: list[str], taken: list[str]) -> list[str]:
    """Names for new columns. One that is in use gets a number."""
    chosen = list(taken)
    for name in names:
        options = chain([name], (f"{name}_{number}" for number in count(2)))
        chosen.append(next(option for option in options if option not in chosen))
    return chosen[len(taken) :]


def is_weights(file_name: str) -> bool:
    return file_name.endswith((".safetensors", ".bin"))
