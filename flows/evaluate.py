"""Scoring a model that is trained already."""

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.coordinator.approval import answer_to, approved
from prefect_finetune.coordinator.form_flow import planned_flow
from prefect_finetune.coordinator.preparing import pin, place, scoring_run
from prefect_finetune.kinds import all_kinds, kind_of
from prefect_finetune.nodes.attempts import attempts
from prefect_finetune.report.result import RunResult
from prefect_finetune.run import Results, Run, ScoredRun
from prefect_finetune.sources import kind_of_model
from prefect_finetune.spec.forms import EvaluateParameters
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.spec.outcome import Promotion
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.plans import Plan
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.records import Verdict
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import check, download, evaluate, promote, report
from prefect_finetune.tasks.lineage import record
from prefect_finetune.tasks.promote import propose


def prepare(p: EvaluateParameters, store: FinetuneStore) -> Run[EvaluateJob]:
    require_tag_for(store.opened, p.tag, "evaluation")
    placed = place(p)
    scored = pin(p, store)
    data = p.part(DataSource)
    for kind in all_kinds():
        if kind.judged_by and getattr(p, kind.judged_by) and not data.kind:
            data = data.model_copy(update={"kind": kind.task})
    dataset = rows_to_score(data, p.part(Sampling), scored, store)
    return scoring_run(p, dataset, scored, placed, store)


def rows_to_score(data: DataSource, sampling: Sampling, model: ModelSource, store: FinetuneStore) -> DatasetRef:
    kind = kind_of_model(model, store.opened, None) if model.artifact else None
    if kind and kind is not kind_of("text") and not (data.kind or data.data.startswith("@")):
        data = data.model_copy(update={"kind": kind.task})  # or short answers could be taken for labels
    return download(data, sampling, store, for_training=False, models=[model])


def score_and_report(run: Run[EvaluateJob]) -> RunResult:
    results = score(run)
    verdict = promote_if_asked(run, results)
    return report(run, results, verdict)


def score(run: Run[EvaluateJob]) -> Results:
    plan = approved(run, check(run))
    return record(run, plan, _score_as_planned(run, plan))


def _score_as_planned(run: Run[EvaluateJob], plan: Plan) -> Results:
    for attempt in attempts(run, plan):
        with attempt as nodes:
            scores = evaluate(run, nodes)
            guard = evaluate(run.scoring_of_guard(run.job.model), nodes) if run.guard else None
            if run.holder:
                evaluate(run.scoring_of_holder(run.holder), nodes)
    return Results(evaluation=scores, guard=guard)


def _score_holder(run: Run[EvaluateJob]) -> None:
    """These scores stay out of its lineage, since a tag's holder may have learned some of the rows."""
    _score_as_planned(run, approved(run, check(run)))


def promote_if_asked(run: ScoredRun, results: Results) -> Verdict | None:
    rules = run.parameters.part(Promotion)
    if not rules.promote:
        return None
    answer = answer_to(propose(run, results, _score_holder)) if rules.confirm_promotion else None
    return promote(run, results, _score_holder, answer)


model = planned_flow("evaluate/model", EvaluateParameters, prepare, score_and_report)
