"""The forms of finetune/glue, finetune/text and finetune/demo."""


# mypy: disable-error-code=misc

from pydantic import Field

from prefect_finetune.kinds.classify import Classifying
from prefect_finetune.spec.forms import FinetuneParameters, SizedParameters
from prefect_finetune.spec.parameters import Calibrating, Epochs, LearningRate, Model
from prefect_finetune.spec.reading import USUAL_GLUE_TASK, GlueTask, Location, OwnSource


class GlueSource(Location):
    task: GlueTask = Field(USUAL_GLUE_TASK, description="Train on this GLUE task.")


class GlueParameters(Calibrating, Classifying, FinetuneParameters, GlueSource):
    """Fine-tune a model on one of the nine GLUE tasks, and score it."""


class TextParameters(Calibrating, Classifying, SizedParameters, OwnSource):
    """Fine-tune a classifier or a regressor on your own rows. `prefect-finetune inspect` shows how they are read."""


class DemoParameters(FinetuneParameters):
    """Teach a tiny model to route a bundled sample of model-labelled support tickets."""

    model: Model = "google/bert_uncased_L-2_H-128_A-2"
    epochs: Epochs = 10
    lr: LearningRate = 5e-4

    @property
    def source(self) -> None:
        return None
