"""The pipeline: download, fine-tune, evaluate, report."""

from typing import Any

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.flows.coordinator import carry_out, pin, place
from prefect_finetune.flows.form import form_flow
from prefect_finetune.spec.orders import Order
from prefect_finetune.spec.parameters import DataSource, DemoParameters, GlueParameters, Recipe, Sampling
from prefect_finetune.tasks import download
from prefect_finetune.tasks.report import report


def finetune(p: GlueParameters | DemoParameters, data: DataSource | None, store: FinetuneStore) -> dict[str, Any]:
    target, execution = place(p)
    base = pin(p, store)
    dataset = download(data, p.part(Sampling), store)
    order = Order(dataset=dataset, model=base, recipe=p.part(Recipe), execution=execution)
    results = carry_out(order, target, store)  # fine-tune and evaluate, here or on the target's work pool
    return report(order, results, store)


@form_flow("finetune", GlueParameters)
def glue(p: GlueParameters, store: FinetuneStore) -> dict[str, Any]:
    """Fine-tune a model on one of the nine GLUE tasks, and score it."""
    return finetune(p, p.part(DataSource), store)


@form_flow("finetune", DemoParameters)
def demo(p: DemoParameters, store: FinetuneStore) -> dict[str, Any]:
    """Teach a tiny model to route a bundled sample of model-labelled support tickets."""
    return finetune(p, None, store)
