"""A model over a file."""

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.data.outputs import Destination
from prefect_finetune.data.pinning import Access
from prefect_finetune.errors import InputError
from prefect_finetune.flows.coordinator import on_target, pin, place
from prefect_finetune.flows.form import planned_flow
from prefect_finetune.remote.run import Run
from prefect_finetune.report.result import RunResult
from prefect_finetune.settings import current_settings
from prefect_finetune.sources import kind_of_model
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.forms import PredictParameters
from prefect_finetune.spec.parameters import Delivery, Predicting, Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import check, download, predict, report
from prefect_finetune.work import Predict, Results


def _require_same_texts(model: ModelSource, rows: DatasetRef, store: FinetuneStore) -> None:
    trained = store.opened.load(model.artifact).details.get("texts") if model.artifact else None
    if trained and trained != (found := len(rows.info.text_columns)):
        raise InputError(f"text_columns: the model was trained on {trained} texts a row, and {found} are read. Set it.")


def destination(p: Group, store: FinetuneStore) -> Destination | None:
    access, delivery = Access(current_settings().base_folder, aws=store.access), p.part(Delivery)
    if not delivery.output:
        return None
    return Destination(delivery.output, p.part(DataSource).data, access, store.opened, delivery.overwrite)


def prepare(p: PredictParameters, store: FinetuneStore) -> Run[Predict]:
    destination(p, store)  # a mistake in it shows before the work is paid for
    require_tag_for(store.opened, p.tag, "prediction")
    target, execution = place(p)
    model = pin(p, store)
    kind = kind_of_model(model, store.opened, hub_token())
    kind.require_applicable(p.part(Predicting), model.name)
    rows = download(p.part(DataSource), Sampling(), store, unlabelled=kind.inputs, models=[model])
    _require_same_texts(model, rows, store)
    return Run(Predict(dataset=rows, model=model, predicting=p.part(Predicting), execution=execution), p, target, store)


def predict_and_report(run: Run[Predict]) -> RunResult:
    results = on_target(run, check(run), predict_rows)
    return report(run, results, output=destination(run.parameters, run.store))


def predict_rows(work: Predict, store: FinetuneStore) -> Results:
    return Results(predictions=predict(work.dataset, work.model, work.predicting, work.execution, store))


batch = planned_flow("predict/batch", PredictParameters, prepare, predict_and_report)
