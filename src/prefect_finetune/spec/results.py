"""What each job of the engine returns. Only the first rank has a result, and it travels to the task as JSON."""

from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.references import Record, Training
from prefect_finetune.spec.workload import Trace, Workload


class Stored(Record):
    """The artifact that a job has published."""

    path: str
    id: str


class Trained(Stored):
    training: Training
    """Of this job. An earlier run may have made the same weights, and the manifest has that one's."""


class Predicted(Stored):
    resumed_from_row: int | None = None


class Merged(Record):
    rounded: bool
    """Whether the weights were written in fewer bits than they were summed in."""


class Checked(Workload):
    """As the store keeps it, which is with its trace."""

    trace: Trace | None = None


class ModelSize(Record):
    parameters: int
    active: int
    """Those that take part in every token's arithmetic."""
    longest: int
    """The most tokens that it reads in a row."""


class JobsLeft(Record):
    """The self-test's checks that need an engine of their own, by their names."""

    jobs: dict[str, TrainJob]
