"""The check task: find a run's mistakes, its size and its machines, on a CPU and before anything is rented."""

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.models import on_this_machine
from prefect_finetune.keys import check_path, finetune_key, size_path
from prefect_finetune.kinds.sizing import BaseModel
from prefect_finetune.launch.hardware import cpu_has_bf16
from prefect_finetune.nodes.local import Nodes, R
from prefect_finetune.planning.plan import make_plan
from prefect_finetune.run import ModelRun
from prefect_finetune.spec.jobs import CheckJob, EvaluateJob, Execution, PredictJob, TrainJob
from prefect_finetune.spec.parameters import Prompting, Recipe
from prefect_finetune.spec.plans import Plan
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.spec.results import Checked, ModelSize
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store.index import find_cached
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.stage import from_store, staged_key


def _checked(path: str, job: TrainJob | EvaluateJob | PredictJob, store: FinetuneStore, shape: type[R]) -> R:
    """Build the model in an engine process that loads no weights, unless that has been done before."""
    if record := store.opened.read_record(path):
        return shape.model_validate(record)

    def described(model: ModelSource) -> ModelSource:
        staged = find_cached(store.opened, staged_key(model, store.opened), Execution()).artifact
        return from_store(model, staged) if staged else on_this_machine(model, hub_token(), weights=False)

    job = job.model_copy(update={"model": described(job.model), "extras": job.extras.with_teacher(described)})
    found = Nodes(store).launch("check", CheckJob(store=store.uri, job=job, size_only=shape is ModelSize), shape)
    store.opened.write_record(path, found.model_dump(mode="json"))
    return found


def size_of(model: ModelSource, dataset: DatasetRef, prompting: Prompting, store: FinetuneStore) -> BaseModel:
    recipe = Recipe(**prompting.model_dump(), max_length=None)
    key = finetune_key(dataset.id, model, recipe)
    job = TrainJob(store=store.uri, key=key, dataset=dataset, model=model, recipe=recipe)
    size = _checked(size_path(dataset.info.task, model), job, store, ModelSize)
    return BaseModel(model.name, size.parameters, size.active, size.longest)


def measure(run: ModelRun) -> Workload:
    job = run.job
    has_16_bits = run.execution.compute.gpus or cpu_has_bf16()
    if isinstance(job, TrainJob) and job.recipe.precision == "auto" and not has_16_bits:
        job = job.model_copy(update={"recipe": job.recipe.model_copy(update={"precision": "fp32"})})
    path = check_path(job.dataset.id, job.model, job.options, job.extras)
    return Workload(**dict(_checked(path, job, run.store, Checked)))


@step("check")
def check(run: ModelRun) -> Plan:
    return make_plan(run, measure)
