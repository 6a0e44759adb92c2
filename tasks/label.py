"""The tasks of label/rows: asking an endpoint, and making a dataset of a teacher's replies."""

import logging
import math

from prefect.cache_policies import NO_CACHE
from prefect.tasks import task

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import counted
from prefect_finetune.lineage.labelling import Labelled, publish_labelled
from prefect_finetune.report.events import materialize
from prefect_finetune.report.progress import log, showing_progress
from prefect_finetune.scores.endpoint import Endpoint, Limits, ask_each
from prefect_finetune.spec.fields import seconds_in
from prefect_finetune.spec.forms import LabelParameters
from prefect_finetune.spec.labelling import Labelling
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.store.replies import Reply
from prefect_finetune.tasks.base import step


@task(name="ask", task_run_name="ask", cache_policy=NO_CACHE, persist_result=False)
def ask_endpoint(
    endpoint: Endpoint, instructions: str, texts: list[str], p: LabelParameters, store: FinetuneStore
) -> tuple[list[Reply | None], int]:
    """Its result is not stored again, since the store has each reply."""
    if p.max_cost and not endpoint.prices:
        raise InputError("max_cost: the teacher's block has no prices. Set its input_price and output_price.")
    seconds = seconds_in(p.max_duration) if p.max_duration else math.inf
    with showing_progress("ask"):
        return ask_each(
            endpoint, instructions, texts, store.opened, Limits(p.max_requests, p.max_cost or math.inf, seconds)
        )


@step("label")
def label(labelled: Labelled, source: str, store: FinetuneStore) -> tuple[DatasetRef, Labelling]:
    dataset, labelling = publish_labelled(store.opened, labelled, source)
    materialize(store.opened, dataset)
    if labelling.unusable:
        log(f"The teacher gave none of the labels for {counted(labelling.unusable, 'row')}.", logging.WARNING)
    made = DatasetRef(id=dataset.id, uri=dataset.uri, cached=not labelled.asked, info=dataset.as_dataset.info)
    return made, labelling.model_copy(update={"guesses": []})
