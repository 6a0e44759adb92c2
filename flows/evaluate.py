"""The evaluate step alone."""

from typing import Any

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.flows.coordinator import carry_out, pin, place
from prefect_finetune.flows.form import form_flow
from prefect_finetune.spec.orders import Order
from prefect_finetune.spec.parameters import DataSource, EvaluateParameters, Sampling, Scoring
from prefect_finetune.tasks import download
from prefect_finetune.tasks.report import report


@form_flow("evaluate", EvaluateParameters)
def model(p: EvaluateParameters, store: FinetuneStore) -> dict[str, Any]:
    """Score a stored, local or Hub model on a dataset."""
    target, execution = place(p)
    scored = pin(p, store)
    dataset = download(p.part(DataSource), p.part(Sampling), store)
    order = Order(dataset=dataset, model=scored, scoring=p.part(Scoring), execution=execution)
    return report(order, carry_out(order, target, store), store)
