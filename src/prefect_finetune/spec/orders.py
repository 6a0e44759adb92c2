"""What a coordinator asks of the machine that trains and scores, and what it gets back."""

from prefect_finetune import __version__
from prefect_finetune.spec.fields import Spec
from prefect_finetune.spec.parameters import Checkpointing, Compute, Recipe, Scoring
from prefect_finetune.spec.references import DatasetRef, EvaluationRef, ModelRef, ModelSource


class Execution(Spec):
    """How to carry a task out. Only `rehearsal` has any bearing on its key."""

    compute: Compute = Compute(gpus=0)
    checkpointing: Checkpointing = Checkpointing()
    refresh: bool = False
    emulate_gpus: bool = False
    flow_run: str | None = None

    @property
    def rehearsal(self) -> bool:
        return self.emulate_gpus and bool(self.compute.gpus)


class Order(Spec):
    """Fine-tune `model` if there is a recipe, then score it."""

    dataset: DatasetRef
    model: ModelSource
    execution: Execution
    recipe: Recipe | None = None
    scoring: Scoring = Scoring()
    version: str = __version__


class Results(Spec):
    model: ModelRef | None
    evaluation: EvaluationRef
