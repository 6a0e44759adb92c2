"""The pipeline: download, check, fine-tune, evaluate, promote and report. Each step is a file in `tasks`."""

from functools import cache

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.coordinator.approval import approved
from prefect_finetune.coordinator.extras import rows_to_replay
from prefect_finetune.coordinator.form_flow import FormFlow, planned_flow
from prefect_finetune.coordinator.preparing import pin, place, training_run
from prefect_finetune.flows.evaluate import promote_if_asked
from prefect_finetune.kinds import training_forms
from prefect_finetune.nodes.attempts import attempts
from prefect_finetune.report.result import RunResult
from prefect_finetune.run import Results, Run
from prefect_finetune.spec.forms import FinetuneParameters
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import check, cross_validate, download, evaluate, fine_tune, report
from prefect_finetune.tasks.lineage import early_baselines, record


def prepare(p: FinetuneParameters, store: FinetuneStore) -> Run[TrainJob]:
    require_tag_for(store.opened, p.tag, "model")
    placed = place(p)
    base = pin(p, store)
    replayed = rows_to_replay(p, store)
    dataset = download(p.source, p.part(Sampling), store, models=[base], learned=replayed)
    return training_run(p, dataset, base, placed, store, replayed)


def finetune(run: Run[TrainJob]) -> RunResult:
    results = train_and_score(run)
    verdict = promote_if_asked(run, results)
    return report(run, results, verdict)


def train_and_score(run: Run[TrainJob]) -> Results:
    plan = approved(run, check(run))  # on a CPU; rents nothing
    with early_baselines(run, plan) as baselines:
        for attempt in attempts(run, plan):  # the retry policy
            with attempt as nodes:  # rents on the first cache miss
                if run.job.recipe.cross_validate:
                    cross_validate(run, nodes)
                model = fine_tune(run, nodes)
                scores = evaluate(run.scoring_of(model.id), nodes, wait_for=[model])
                guard = evaluate(run.scoring_of_guard(run.source_of(model.id)), nodes) if run.guard else None
                if run.holder and run.holder.version != model.id:
                    evaluate(run.scoring_of_holder(run.holder), nodes)
        return record(run, plan, Results(model=model, evaluation=scores, guard=guard), baselines)


@cache
def _flow(name: str) -> FormFlow:
    return planned_flow(f"finetune/{name}", training_forms()[name], prepare, finetune)


def __getattr__(name: str) -> FormFlow:
    """Return the flow of the deployment `finetune/NAME`. There is one for each form of each kind."""
    if name.startswith("_") or name not in training_forms():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _flow(name)
