"""The cross-validate task: the recipe is trained once without each fold, and only its answers there are kept."""

from prefect_finetune.nodes.local import Nodes
from prefect_finetune.report.progress import log
from prefect_finetune.run import Run
from prefect_finetune.spec.folds import FOLDS
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.results import Stored
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.cache import cache_entry
from prefect_finetune.tasks.fine_tune import base_for_training


@step("cross-validate")
def cross_validate(run: Run[TrainJob], nodes: Nodes) -> None:
    hit = "this fold was already trained with this data, base and recipe."
    for number, fold in enumerate(run.folds(), start=1):
        with cache_entry(run.store.opened, fold.job.key, lambda _: hit, run.execution) as entry:
            if entry.artifact is None:
                log(f"Training without fold {number} of {FOLDS}.")
                job = fold.job_for_the_engine(model=base_for_training(fold, nodes))
                nodes.launch("cross-validate", job, Stored, entry.lock_lost)
