"""Scoring a model that is trained already."""

from collections.abc import Callable

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import InputError
from prefect_finetune.flows.coordinator import on_target, pin, place, with_holder
from prefect_finetune.flows.form import planned_flow
from prefect_finetune.kinds import kind_of
from prefect_finetune.remote.run import Run
from prefect_finetune.report.result import RunResult
from prefect_finetune.sources import kind_of_model
from prefect_finetune.spec.forms import EvaluateParameters
from prefect_finetune.spec.parameters import Promotion, Sampling, Scoring
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import check, download, evaluate, promote, report
from prefect_finetune.work import Evaluate, Results, ScoredWork


def prepare(
    p: EvaluateParameters, store: FinetuneStore, download: Callable[..., DatasetRef] = download
) -> Run[Evaluate]:
    require_tag_for(store.opened, p.tag, "evaluation")
    target, execution = place(p)
    scored, data = pin(p, store), p.part(DataSource)
    if p.promote and scored.kind != "stored":
        raise InputError("promote: only a stored model can hold a tag. Give the model as @ID, or leave promote out.")
    kind = kind_of_model(scored, store.opened, None) if scored.artifact else None
    if kind and kind is not kind_of(None) and not (data.kind or data.data.startswith("@")):
        data = data.model_copy(update={"kind": kind.task})  # or short answers could be taken for labels
    dataset = download(data, p.part(Sampling), store, for_training=False, models=[scored])
    if kind and kind.pipeline != (held := kind_of(dataset.info.task)).pipeline:
        raise InputError(
            f"data: it holds {held.holds}, which {kind.model_noun} is not scored on. Check model and kind."
        )
    work = Evaluate(dataset=dataset, model=scored, scoring=p.part(Scoring), execution=execution)
    return Run(with_holder(work, p, store), p, target, store)


def score_and_report(run: Run[Evaluate]) -> RunResult:
    results = score_on_target(run)
    verdict = promote(run, results, score_on_target) if run.parameters.part(Promotion).promote else None
    return report(run, results, verdict)


def score_on_target(run: Run[Evaluate]) -> Results:
    return on_target(run, check(run), score)


def score(work: Evaluate, store: FinetuneStore) -> Results:
    evaluation = evaluate(work.dataset, work.model, work.scoring, work.execution, store)
    score_holder(work, store)
    return Results(evaluation=evaluation)


def score_holder(work: ScoredWork, store: FinetuneStore) -> None:
    if work.holder:
        score(work.scoring_of(work.holder), store)


model = planned_flow("evaluate/model", EvaluateParameters, prepare, score_and_report)
