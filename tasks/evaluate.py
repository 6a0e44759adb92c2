"""The evaluate task: a fresh engine process scores the model as it is stored."""

from functools import partial

from prefect_finetune.nodes.local import Nodes
from prefect_finetune.run import Run
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.spec.references import EvaluationRef
from prefect_finetune.spec.results import Stored
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.cache import cache_entry
from prefect_finetune.tasks.stage import within_reach


@step("evaluate")
def evaluate(run: Run[EvaluateJob], nodes: Nodes) -> EvaluationRef:
    """Predict every row that is not a training row, and score the splits that have labels."""
    store = run.store.opened
    hit = "this model was already scored on these rows."
    with cache_entry(store, run.job.key, lambda _: hit, run.execution) as entry:
        scores = entry.artifact
        if scores is None:
            reach = partial(within_reach, nodes=nodes)
            job = run.job_for_the_engine(model=reach(run.job.model), extras=run.job.extras.with_teacher(reach))
            scores = store.load(nodes.launch("evaluate", job, Stored, entry.lock_lost).path)
    return EvaluationRef(id=scores.id, uri=scores.uri, cached=entry.cached, **dict(scores.as_evaluation))
