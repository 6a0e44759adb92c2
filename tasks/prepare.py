"""What the coordinator does before a machine is rented: check the order, and stage its model."""

from pathlib import Path

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.models import model_files, on_this_machine
from prefect_finetune.keys import check_key, stage_key
from prefect_finetune.spec.jobs import CheckJob, Key
from prefect_finetune.spec.orders import Execution, Order
from prefect_finetune.spec.parameters import Scoring
from prefect_finetune.spec.references import ModelSource, Workload
from prefect_finetune.store import Artifact
from prefect_finetune.store.index import point
from prefect_finetune.tasks.cache import find, find_or_make
from prefect_finetune.tasks.engine import run_job
from prefect_finetune.tasks.states import step


def _from_store(model: ModelSource, staged: Artifact) -> ModelSource:
    return model.model_copy(update={"artifact": staged.path, "folder": None})


@step("check")
def check(order: Order, store: FinetuneStore) -> Workload:
    """Find the order's mistakes, and its size, in a CPU process that loads no weights."""
    scoring = Scoring(max_length=order.recipe.max_length) if order.recipe else order.scoring
    path = f"checks/{check_key(order.dataset.id, order.model, scoring, not order.recipe).digest}.json"
    if not (passed := store.opened.read_record(path)):
        staged = find(store.opened, stage_key(order.model), Execution()).artifact
        model = _from_store(order.model, staged) if staged else on_this_machine(order.model, hub_token(), weights=False)
        job = CheckJob(
            store=store.uri, dataset=order.dataset, model=model, scoring=scoring, needs_head=not order.recipe
        )
        passed = run_job("check", job, store)
        store.opened.write_record(path, passed)
    return Workload.model_validate(passed)


@step("stage")
def stage(model: ModelSource, store: FinetuneStore) -> ModelSource:
    """Copy a base model to the store, so that the GPU machine needs neither the Hub nor a token."""
    if model.artifact:
        return model

    def make(key: Key, _: object) -> Artifact:
        folder = Path(str(on_this_machine(model, hub_token()).folder))
        files = model_files(folder, model.trust_remote_code)
        artifact = store.opened.publish("base", files, {"name": model.name, "version": model.version})
        point(store.opened, key, artifact)
        return artifact

    staged, _ = find_or_make(
        store.opened, stage_key(model), make, lambda _: f"{model.name} is already in the store.", Execution()
    )
    return _from_store(model, staged)
