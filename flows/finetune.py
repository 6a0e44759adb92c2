"""The pipeline: download, check, fine-tune, evaluate, promote and report. Each step is a file in `tasks`."""

from collections.abc import Callable

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import InputError
from prefect_finetune.flows.coordinator import on_target, pin, place, with_holder
from prefect_finetune.flows.evaluate import score_holder, score_on_target
from prefect_finetune.flows.form import FormFlow, planned_flow
from prefect_finetune.flows.sizing import with_usual_values
from prefect_finetune.kinds import kind_of
from prefect_finetune.remote.run import Run
from prefect_finetune.report.result import RunResult
from prefect_finetune.spec.forms import FORMS, FinetuneParameters, SizedParameters
from prefect_finetune.spec.parameters import Answering, ModelChoice, Promotion, Recipe, Sampling, Scoring
from prefect_finetune.spec.references import DatasetInfo, DatasetRef, ModelSource
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import check, download, evaluate, fine_tune, promote, report
from prefect_finetune.tasks.fine_tune import fine_tune_until_pause
from prefect_finetune.work import Results, Train


def prepare(
    p: FinetuneParameters,
    store: FinetuneStore,
    pin: Callable[[ModelChoice, FinetuneStore], ModelSource] = pin,
    download: Callable[..., DatasetRef] = download,
) -> Run[Train]:
    """A sweep gives its own `pin` and `download`, so that all its trials see one model and one dataset."""
    require_tag_for(store.opened, p.tag, "model")
    target, execution = place(p)
    base = pin(p.part(ModelChoice), store)
    dataset = download(p.source, p.part(Sampling), store, models=[base])
    _require_trainable(dataset.info, p)
    scoring = p.part(Answering).part(Scoring)
    work = Train(dataset=dataset, model=base, recipe=p.part(Recipe), scoring=scoring, execution=execution)
    kind_of(dataset.info.task).require_recipe(work.recipe, dataset.info)
    work = with_holder(work, p, store)
    return Run(with_usual_values(work, p, store) if isinstance(p, SizedParameters) else work, p, target, store)


def finetune(run: Run[Train]) -> RunResult:
    plan = check(run)  # on a CPU; rents nothing
    results = on_target(run, plan, train_and_score)
    verdict = promote(run, results, score_on_target) if run.parameters.part(Promotion).promote else None
    return report(run, results, verdict)


def train_and_score(work: Train, store: FinetuneStore) -> Results:
    """Fine-tune, then evaluate. This is the part that runs on the target's machine."""
    if work.execution.pause_at:
        fine_tune_until_pause(work, store)
        return Results()
    model = fine_tune(work.dataset, work.model, work.recipe, work.execution, store)
    evaluation = evaluate(work.dataset, model, work.scoring, work.execution, store, work.model.trust_remote_code)
    score_holder(work, store)
    return Results(model=model, evaluation=evaluation)


def _require_trainable(info: DatasetInfo, p: FinetuneParameters) -> None:
    if (kind := kind_of(info.task)) is not kind_of(p.reads):
        raise InputError(
            f"data: it holds {kind.holds}. Use finetune/{kind.task}, or set text_columns and label_column."
        )
    require_train_split(info)


def require_train_split(info: DatasetInfo) -> None:
    if "train" not in info.splits:
        raise InputError(f"data: there is no train split, only {', '.join(info.splits)}. Add one.")


def _flow(name: str) -> FormFlow:
    return planned_flow(f"finetune/{name}", FORMS[name], prepare, finetune)


glue, text, demo = _flow("glue"), _flow("text"), _flow("demo")
instruct, preference = _flow("instruct"), _flow("preference")
tokens, seq2seq, embeddings = _flow("tokens"), _flow("seq2seq"), _flow("embeddings")
