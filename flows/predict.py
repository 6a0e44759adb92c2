"""A model over a file."""

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.data.locations import Access
from prefect_finetune.data.models import writes_text
from prefect_finetune.data.outputs import Destination
from prefect_finetune.errors import InputError
from prefect_finetune.flows.coordinator import Request, pin, place
from prefect_finetune.flows.form import order_flow
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.forms import PredictParameters
from prefect_finetune.spec.orders import Order
from prefect_finetune.spec.parameters import Generation, Predicting, Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.tasks import download


def _require_same_texts(model: ModelSource, rows: DatasetRef, store: FinetuneStore) -> None:
    trained = store.opened.load(model.artifact).details.get("texts") if model.artifact else None
    if trained and trained != (found := len(rows.info.text_columns)):
        raise InputError(f"text_columns: the model was trained on {trained} texts a row, and {found} are read. Set it.")


@order_flow("predict", PredictParameters)
def batch(p: PredictParameters, store: FinetuneStore) -> Request:
    """Run a classifier or a language model over a file's rows."""
    access = Access(current_settings().base_folder, aws=store.access)
    output = Destination(p.output, p.data, access) if p.output else None
    target, execution = place(p)
    model = pin(p, store)
    chat = writes_text(model, store.opened, hub_token())
    for name in () if chat else p.part(Generation).model_dump(exclude_defaults=True):
        raise InputError(f'{name}: "{model.name}" is not a language model, and writes no text. Leave it out.')
    rows = download(p.part(DataSource), Sampling(), store, unlabelled="prompts" if chat else "texts")
    _require_same_texts(model, rows, store)
    order = Order(dataset=rows, model=model, predicting=p.part(Predicting), execution=execution)
    return Request(order, p, target, output)
