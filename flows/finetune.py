"""The pipeline: download here; then `carry_out` plans, fine-tunes, evaluates, promotes and reports."""

from collections.abc import Callable

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.errors import InputError
from prefect_finetune.flows.coordinator import Request, pin, place
from prefect_finetune.flows.form import order_flow
from prefect_finetune.spec.forms import (
    DemoParameters,
    FinetuneParameters,
    GlueParameters,
    InstructParameters,
    TextParameters,
)
from prefect_finetune.spec.orders import Order
from prefect_finetune.spec.parameters import Answering, ModelChoice, Recipe, Sampling, Scoring
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import INSTRUCT, DatasetRef, ModelSource
from prefect_finetune.tasks import download

Pin = Callable[[ModelChoice, FinetuneStore], ModelSource]
Download = Callable[[DataSource | None, Sampling, FinetuneStore], DatasetRef]


def _source(p: FinetuneParameters) -> DataSource | None:
    if isinstance(p, DemoParameters):
        return None
    return p.part(DataSource).model_copy(update={"kind": INSTRUCT} if isinstance(p, InstructParameters) else {})


def finetune(p: FinetuneParameters, store: FinetuneStore, pin: Pin = pin, download: Download = download) -> Request:
    """A sweep gives its own `pin` and `download`, so that all its trials see one model and one dataset."""
    target, execution = place(p)
    base = pin(p.part(ModelChoice), store)
    dataset = download(_source(p), p.part(Sampling), store)
    if dataset.info.is_chat and not isinstance(p, InstructParameters):
        raise InputError("data: it holds conversations. Use finetune/instruct, or set text_columns and label_column.")
    scoring = p.part(Answering).part(Scoring)
    order = Order(dataset=dataset, model=base, recipe=p.part(Recipe), scoring=scoring, execution=execution)
    return Request(order, p, target)


@order_flow("finetune", GlueParameters)
def glue(p: GlueParameters, store: FinetuneStore) -> Request:
    """Fine-tune a model on one of the nine GLUE tasks, and score it."""
    return finetune(p, store)


@order_flow("finetune", TextParameters)
def text(p: TextParameters, store: FinetuneStore) -> Request:
    """Fine-tune a classifier or a regressor on your own rows. `prefect-finetune inspect` shows how they are read."""
    return finetune(p, store)


@order_flow("finetune", InstructParameters)
def instruct(p: InstructParameters, store: FinetuneStore) -> Request:
    """Teach a causal language model to answer instructions or conversations, and compare it with its base."""
    return finetune(p, store)


@order_flow("finetune", DemoParameters)
def demo(p: DemoParameters, store: FinetuneStore) -> Request:
    """Teach a tiny model to route a bundled sample of model-labelled support tickets."""
    return finetune(p, store)
