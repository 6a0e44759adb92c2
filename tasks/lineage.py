"""The baselines task, which also keeps beside a model its cost, speed, scores and findings, and its card."""

from contextlib import AbstractContextManager, nullcontext

from prefect.runtime import flow_run

from prefect_finetune.data.audit import LEFT_OUT
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.baselines import rival_scores, tfidf_scores
from prefect_finetune.lineage.details import intervals_of
from prefect_finetune.lineage.folds import publish_cross_validation
from prefect_finetune.lineage.notes import FirstRun, add_notes, read_notes, replace_notes
from prefect_finetune.planning.estimates import record_timing
from prefect_finetune.report.card import CARD, model_card
from prefect_finetune.report.progress import showing_progress
from prefect_finetune.report.warnings import warnings_of
from prefect_finetune.run import Results, Run, ScoredRun
from prefect_finetune.scores.progress import HeadStart
from prefect_finetune.spec.folds import CROSS_VALIDATED
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.labelling import Labelling, labelling_path
from prefect_finetune.spec.plans import Plan
from prefect_finetune.spec.references import EvaluationRef
from prefect_finetune.store import Artifact, Store
from prefect_finetune.tasks.base import step


def _findings(plan: Plan, evaluation: Artifact, model: Artifact | None, store: Store) -> dict[str, str]:
    """A cached run builds no model, so it takes what that showed from the run that did."""
    found = dict(read_notes(store, evaluation.path).findings or {})
    found.pop(LEFT_OUT, None)  # another file may have given the same rows
    own: dict[str, list[str]] = {}
    for each in plan.checks:
        if each.status == "warning":
            own.setdefault(each.check, []).append(each.message)
    labelling = store.read_as(labelling_path(str(evaluation.dataset_id)), Labelling)
    if labelling and not labelling.labelled_by_people:
        found["model-labelled"] = (
            f"The scored rows are model-labelled, so a score is agreement with {labelling.teacher}."
        )
    if model:
        found |= model.as_model.caveats
    found |= evaluation.as_evaluation.caveats
    return found | {check: " ".join(messages) for check, messages in own.items()}


def early_baselines(run: Run[TrainJob], plan: Plan) -> AbstractContextManager[HeadStart | None]:
    """They are fitted while the model trains, unless training needs this machine's cores."""
    if not (plan.has_work and (run.target.is_remote or run.execution.compute.gpus)):
        return nullcontext()
    store = run.store.opened
    dataset = store.load(f"datasets/{run.job.dataset.id}")
    return HeadStart(lambda: kind_of(run.job.dataset.info.task).fit_baselines(store, dataset, run.job.recipe))


@step("baselines")
def record(run: ScoredRun, plan: Plan, results: Results, begun: HeadStart | None = None) -> Results:
    """Fit the cheap baselines, and return the results with what stands beside their scores."""
    with showing_progress("baselines"):
        if begun:
            begun.wait()
        return _record(run, plan, results)


def _record(run: ScoredRun, plan: Plan, results: Results) -> Results:
    store = run.store.opened
    trained = results.model
    scores = results.evaluation
    assert scores
    if trained and plan.workload and run.attempts:
        offer = run.attempts[-1].offer
        record_timing(store, run.job, run.target.owner(offer).name, offer, trained, plan.workload)
    evaluation = store.load(f"evaluations/{scores.id}")
    model = store.peek(f"models/{evaluation.as_evaluation.model}")
    remarks = {"findings": _findings(plan, evaluation, model, store), "warnings": warnings_of(store, evaluation)}
    is_new = replace_notes(store, evaluation.path, **remarks)
    origin = FirstRun(
        run=flow_run.name,
        run_id=flow_run.id,
        spend=run.spend if trained and not trained.cached else None,
        trust_remote_code=run.job.model.trust_remote_code,
    )
    if model and trained and run.job.dataset.text_columns:
        replace_notes(store, model.path, text_columns=run.job.dataset.text_columns)
    folded = _cross_validation(run, evaluation)
    if model and folded:
        is_new |= add_notes(store, model.path, evaluation=folded.id)
    if model and results.guard:
        is_new |= add_notes(store, model.path, evaluation=results.guard.id)
    if model and (add_notes(store, model.path, origin if trained else None, evaluation.id) or is_new):
        for each in filter(None, [evaluation, folded]):
            intervals_of(store, each)
            tfidf_scores(store, each)
            rival_scores(store, each)
        store.backend.write(f"{model.path}/{CARD}", model_card(store, model).encode())
    scores = scores.model_copy(update=remarks | {"rows_left_out": run.job.dataset.left_out})
    by_folds = folded and EvaluationRef(id=folded.id, uri=folded.uri, **dict(folded.as_evaluation))
    return results.model_copy(update={"evaluation": scores, "cross_validation": by_folds})


def _cross_validation(run: ScoredRun, evaluation: Artifact) -> Artifact | None:
    if not run.all_rows:
        return None
    store = run.store.opened
    folded = publish_cross_validation(store, run.all_rows, run.fold_answers(), evaluation)
    replace_notes(store, folded.path, findings={"cross-validation": CROSS_VALIDATED})
    return folded
