"""What `launch` asks of the engine, and what the engine reports back as lines of JSON."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, TypeAdapter

from prefect_finetune.spec.fields import Spec
from prefect_finetune.spec.parameters import Checkpointing, Predicting, Recipe, Scoring, Sharding, Tracking
from prefect_finetune.spec.references import DatasetRef, ModelSource

LAUNCHER_VARIABLE = "FINETUNE_LAUNCHER_PID"
CORES_VARIABLE = "FINETUNE_RANK_CORES"
"""A JSON list: for each rank of this node, the processors that it is bound to."""
STOP_FILE = "stop"
"""Creating this file beside the job's asks the engine to checkpoint and stop."""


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

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nodes


class _Job(Spec):
    store: str
    model: ModelSource
    hardware: Hardware = Hardware()
    run_id: str | None = None


class DataJob(_Job):
    dataset: DatasetRef


class CheckJob(DataJob):
    """Find what would fail a job, from the model's configuration and tokenizer alone."""

    kind: Literal["check"] = "check"
    recipe: Recipe | None = None
    scoring: Scoring = Scoring()
    predicting: Predicting | None = None

    @property
    def max_length(self) -> int | None:
        if self.recipe:
            return self.recipe.max_length
        return self.predicting.max_length if self.predicting else self.scoring.max_length or self.model.max_length


class TrainJob(DataJob):
    kind: Literal["train"] = "train"
    key: Key
    recipe: Recipe
    checkpointing: Checkpointing = Checkpointing()
    tracking: Tracking = Tracking()
    flow_run: str | None = None


class EvaluateJob(DataJob):
    kind: Literal["evaluate"] = "evaluate"
    key: Key
    scoring: Scoring


class PredictJob(DataJob):
    kind: Literal["predict"] = "predict"
    key: Key
    predicting: Predicting
    shard_rows: int | None = None


class MergeJob(_Job):
    """Write an adapter and its base as one model."""

    kind: Literal["merge"] = "merge"
    chat: bool
    folder: str


Job = CheckJob | TrainJob | EvaluateJob | PredictJob | MergeJob
JOB: TypeAdapter[Job] = TypeAdapter(Annotated[Job, Field(discriminator="kind")])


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
    loss: float | None = None


class Failure(Spec):
    event: Literal["failure"] = "failure"
    kind: str
    message: str
    traceback: str | None = None


class Done(Spec):
    event: Literal["done"] = "done"
    result: dict[str, JsonValue] = Field(default_factory=dict)


Event = Note | Progress | Failure | Done
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])
