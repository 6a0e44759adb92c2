"""The part of a run that needs the GPUs. On a remote target it is a flow run of its own."""

from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Failed

from prefect_finetune import __version__
from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.errors import FinetuneError, TargetError
from prefect_finetune.spec.orders import Order, Results
from prefect_finetune.tasks import evaluate, fine_tune
from prefect_finetune.tasks.dispatch import JOB_FLOW
from prefect_finetune.tasks.states import completed


def work(order: Order, store: FinetuneStore) -> Results:
    dataset, source, execution = order.dataset, order.model, order.execution
    model = fine_tune(dataset, source, order.recipe, execution, store) if order.recipe else None
    evaluation = evaluate(dataset, model or source, order.scoring, execution, store, source.trust_remote_code)
    return Results(model=model, evaluation=evaluation)


@flow(name=JOB_FLOW, persist_result=False, result_serializer="json")
def job(order: dict[str, Any], store: str) -> State[Any]:
    """Fine-tune and evaluate on this machine. Other runs start this; it is not meant to be started by hand."""
    try:
        if order.get("version") != __version__:
            raise TargetError(
                f"The image has prefect-finetune {__version__} and the coordinator {order.get('version')}. "
                "Build and push the image again."
            )
        block = FinetuneStore.named(store)
        return completed(work(Order.model_validate(order), block), block)
    except FinetuneError as error:
        # The state's name tells the coordinator the kind of failure, even when the store is out of reach.
        return Failed(name=error.kind, message=str(error))
