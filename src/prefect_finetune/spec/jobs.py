"""The work that a task gives the engine, and what the engine reports as lines of JSON."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, TypeAdapter

from prefect_finetune.errors import FinetuneError, from_name
from prefect_finetune.spec.compute import Checkpointing, Compute, Sharding
from prefect_finetune.spec.exports import Exporting
from prefect_finetune.spec.extras import NO_EXTRAS, Extras
from prefect_finetune.spec.fields import Spec
from prefect_finetune.spec.outcome import Tracking
from prefect_finetune.spec.parameters import Predicting, Recipe, Scoring
from prefect_finetune.spec.plans import Layout
from prefect_finetune.spec.references import DatasetRef, Figures, ModelSource, Record

LAUNCHER_VARIABLE = "FINETUNE_LAUNCHER_PID"
CORES_VARIABLE = "FINETUNE_RANK_CORES"
"""A JSON list: for each rank of this node, the processors that it is bound to."""
MODELS_VARIABLE = "FINETUNE_MODELS"
"""A folder that outlasts one job, so that a machine fetches each stored model once."""
STOP_FILE = "stop"
"""Creating this file beside the job's asks the engine to checkpoint and stop."""
STOP_SECONDS = 120
"""The time that any job gets to stop."""
LONGEST_STOP_SECONDS = 1800
"""The most that one with slow checkpoints gets. Whatever supervises a live job waits this long for it."""


class Key(Spec):
    """The name of a piece of work, with what went into it so that a miss can be explained."""

    stage: str
    digest: str
    inputs: dict[str, JsonValue]


class Hardware(Spec):
    device: Literal["cpu", "cuda"] = "cpu"
    world_size: int = 1
    """Over all nodes."""
    nodes: int = 1
    gpu_type: str | None = None
    emulated: bool = False
    micro_batch_tokens: int = 8192
    sharding: Sharding = Sharding()
    ram_mib: int | None = None
    save_seconds: float = 0
    """What a checkpoint is expected to take here."""
    has_run_out: bool = False
    """Of memory, which an estimate had said was enough."""

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nodes

    def with_layout(self, layout: Layout) -> Self:
        """So that the engine takes this layout, or a leaner one."""
        sharding = {
            "strategy": "ddp" if layout.strategy == "single" else layout.strategy,
            "offload": layout.offload,
            "gradient_checkpointing": layout.gradient_checkpointing or self.sharding.gradient_checkpointing,
        }
        changes = {"micro_batch_tokens": layout.micro_batch_tokens, "sharding": Sharding.model_validate(sharding)}
        return self.model_copy(update=changes | {"has_run_out": True})


class _Job(Spec):
    store: str
    hardware: Hardware = Hardware()
    run_id: str | None = None


class DataJob(_Job):
    model: ModelSource
    dataset: DatasetRef
    extras: Extras = NO_EXTRAS

    @property
    def options(self) -> Recipe | Scoring | Predicting:
        """The parameters that decide its result."""
        raise NotImplementedError

    @property
    def max_length(self) -> int | None:
        """A model is scored at the length that it was trained with, unless another is asked for."""
        return self.options.max_length or (self.model.max_length if isinstance(self.options, Scoring) else None)


class TrainJob(DataJob):
    action: Literal["train"] = "train"
    key: Key
    recipe: Recipe
    checkpointing: Checkpointing = Checkpointing()
    tracking: Tracking = Tracking()
    flow_run: str | None = None
    pause_at: float | None = None
    """The share of the steps after which training is scored and left as a checkpoint."""
    fold: int | None = None
    """The fold to train without. The job then stores its answers there, and no model."""
    folds: list[str] = Field(default_factory=list)
    """Where the store has the answers of all folds, for the threshold."""

    @property
    def options(self) -> Recipe:
        return self.recipe


class EvaluateJob(DataJob):
    action: Literal["evaluate"] = "evaluate"
    key: Key
    scoring: Scoring
    lacks_labels: bool = False
    """Whether the model is known to be older than some of the data's classes, which it then gets wrong."""

    @property
    def options(self) -> Scoring:
        return self.scoring


class PredictJob(DataJob):
    action: Literal["predict"] = "predict"
    key: Key
    predicting: Predicting
    shard_rows: int | None = None

    @property
    def options(self) -> Predicting:
        return self.predicting


class CheckJob(_Job):
    """Find what would fail a job, from the model's configuration and tokenizer alone."""

    action: Literal["check"] = "check"
    job: TrainJob | EvaluateJob | PredictJob
    size_only: bool = False
    """Whether to give only the model's size and the longest row that it reads, and look at no rows."""


class MergeJob(_Job):
    """Write an adapter and its base as one model."""

    action: Literal["merge"] = "merge"
    model: ModelSource
    task: str
    folder: str
    dtype: str | None = "fp32"
    """Of the written weights. None is the base model's."""


class ExportJob(DataJob):
    """Convert a model into `folder`/files, and score both forms on a dataset that is on this machine."""

    action: Literal["export"] = "export"
    exporting: Exporting
    folder: str
    converter: str | None = None
    """llama.cpp's script."""

    @property
    def options(self) -> Scoring:
        return Scoring()


class AskJob(_Job):
    """Keep a model loaded, and answer each `Question` on standard input."""

    action: Literal["ask"] = "ask"
    model: ModelSource
    predicting: Predicting
    as_base: bool = False
    """Whether the model's base answers in its place, with the same prompts."""


class Question(Spec):
    dataset: DatasetRef
    """A folder on this machine, which also gets the answers."""
    predicting: Predicting
    streams: bool = False
    """Whether a lone reply is reported as it is written."""


class SelfTestJob(_Job):
    """Run the self-test, in a scratch store that all its nodes reach."""

    action: Literal["selftest"] = "selftest"
    key: Key | None = None
    quick: bool = False
    only: list[str] = Field(default_factory=list)
    """The checks to make. Empty: all."""
    done: list[str] = Field(default_factory=list)


Job = CheckJob | TrainJob | EvaluateJob | PredictJob | MergeJob | ExportJob | AskJob | SelfTestJob
JOB: TypeAdapter[Job] = TypeAdapter(Annotated[Job, Field(discriminator="action")])


class Note(Spec):
    event: Literal["note"] = "note"
    message: str
    level: Literal["debug", "info", "warning"] = "info"


class Progress(Spec):
    event: Literal["progress"] = "progress"
    unit: Literal["step", "row"]
    done: int
    total: int
    per_second: float
    figures: Figures = Field(default_factory=dict)
    """Of the latest step, such as its loss."""


class Fallbacks(Spec):
    """The layouts that are left to try if the engine runs out of memory, in their order."""

    event: Literal["fallbacks"] = "fallbacks"
    layouts: list[Layout]


class SaveTime(Spec):
    """How long the last checkpoint took to write and upload."""

    event: Literal["save time"] = "save time"
    seconds: float


class CheckStarted(Spec):
    event: Literal["check started"] = "check started"
    name: str
    fraction_done: float


class CheckResult(Spec):
    event: Literal["check result"] = "check result"
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str

    def __str__(self) -> str:
        return f"{self.status:<8}{self.name:<19}{self.detail}"


class Written(Spec):
    """The next piece of a reply."""

    event: Literal["written"] = "written"
    text: str


class Failure(Spec):
    event: Literal["failure"] = "failure"
    name: str
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: FinetuneError) -> Self:
        return cls(name=error.name, message=str(error))

    @property
    def error(self) -> FinetuneError:
        return from_name(self.name, self.message)


class Answered(Spec):
    event: Literal["answered"] = "answered"
    tokens: list[tuple[int, int]] = Field(default_factory=list)
    """For each row that a language model has answered, those that it read and those that it wrote."""
    failure: Failure | None = None


RawResult = dict[str, JsonValue]
"""A record of `spec.results` on its way to a task. Nothing in between reads it."""


class Done(Spec):
    event: Literal["done"] = "done"
    result: RawResult

    @classmethod
    def of(cls, result: Record | None) -> Self:
        return cls(result=result.model_dump(mode="json") if result else {})


Event = Note | Progress | Fallbacks | SaveTime | CheckStarted | CheckResult | Written | Answered | Failure | Done
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


class Execution(Spec):
    """How to carry a task out. Only `rehearsal` has any bearing on its key."""

    compute: Compute = Compute(gpus=0)
    sharding: Sharding = Sharding()
    tracking: Tracking = Tracking()
    refresh: bool = False
    emulate_gpus: bool = False
    run_id: str | None = None
    """The same for all of a run's attempts, so that `refresh` does not repeat what an earlier one finished."""

    @property
    def rehearsal(self) -> bool:
        return self.emulate_gpus and bool(self.compute.gpus)
