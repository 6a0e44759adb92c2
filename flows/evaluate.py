"""The evaluate step alone."""

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.data.models import writes_text
from prefect_finetune.flows.coordinator import Request, pin, place
from prefect_finetune.flows.form import order_flow
from prefect_finetune.spec.forms import EvaluateParameters
from prefect_finetune.spec.orders import Order
from prefect_finetune.spec.parameters import Sampling, Scoring
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import INSTRUCT
from prefect_finetune.tasks import download


@order_flow("evaluate", EvaluateParameters)
def model(p: EvaluateParameters, store: FinetuneStore) -> Request:
    """Score a stored, local or Hub model on a dataset."""
    target, execution = place(p)
    scored = pin(p, store)
    data = p.part(DataSource)
    if scored.artifact and writes_text(scored, store.opened, None):
        data = data.model_copy(update={"kind": data.kind or INSTRUCT})
    dataset = download(data, p.part(Sampling), store, for_training=False)
    order = Order(dataset=dataset, model=scored, scoring=p.part(Scoring), execution=execution)
    return Request(order, p, target)
