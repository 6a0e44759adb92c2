"""The pipeline: download here; then `carry_out` plans, fine-tunes, evaluates and reports."""

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.flows.coordinator import Request, pin, place
from prefect_finetune.flows.form import order_flow
from prefect_finetune.spec.orders import Order
from prefect_finetune.spec.parameters import Budget, DemoParameters, GlueParameters, Recipe, Sampling, TextParameters
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.tasks import download


def finetune(
    p: GlueParameters | TextParameters | DemoParameters, data: DataSource | None, store: FinetuneStore
) -> Request:
    target, execution = place(p)
    base = pin(p, store)
    dataset = download(data, p.part(Sampling), store)
    order = Order(dataset=dataset, model=base, recipe=p.part(Recipe), execution=execution)
    return Request(order, p.part(Budget), target)


@order_flow("finetune", GlueParameters)
def glue(p: GlueParameters, store: FinetuneStore) -> Request:
    """Fine-tune a model on one of the nine GLUE tasks, and score it."""
    return finetune(p, p.part(DataSource), store)


@order_flow("finetune", TextParameters)
def text(p: TextParameters, store: FinetuneStore) -> Request:
    """Fine-tune a classifier or a regressor on your own rows. `prefect-finetune inspect` shows how they are read."""
    return finetune(p, p.part(DataSource), store)


@order_flow("finetune", DemoParameters)
def demo(p: DemoParameters, store: FinetuneStore) -> Request:
    """Teach a tiny model to route a bundled sample of model-labelled support tickets."""
    return finetune(p, None, store)
