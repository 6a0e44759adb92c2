"""A model over a file."""

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.blocks.database import database
from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.coordinator.approval import approved
from prefect_finetune.coordinator.form_flow import planned_flow
from prefect_finetune.coordinator.preparing import pin, place
from prefect_finetune.data.outputs import Destination, open_destination
from prefect_finetune.data.pinning import Access
from prefect_finetune.errors import InputError
from prefect_finetune.keys import predict_key
from prefect_finetune.nodes.attempts import attempts
from prefect_finetune.report.result import RunResult
from prefect_finetune.run import Results, Run
from prefect_finetune.settings import current_settings
from prefect_finetune.sources import kind_of_model
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.forms import PredictParameters
from prefect_finetune.spec.jobs import PredictJob
from prefect_finetune.spec.outcome import Delivery, Outcome
from prefect_finetune.spec.parameters import Predicting, Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef, ModelSource, PredictionsRef
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import check, download, look_for_drift, predict, report


def _require_same_texts(model: ModelSource, rows: DatasetRef, store: FinetuneStore) -> None:
    trained = store.opened.load(model.artifact).as_model.texts if model.artifact else None
    found = len(rows.info.text_columns)
    if trained and trained != found:
        raise InputError(f"text_columns: the model was trained on {trained} texts a row, and {found} are read. Set it.")


def destination(p: Group, store: FinetuneStore) -> Destination | None:
    delivery = p.part(Delivery)
    if not delivery.output:
        return None
    access = Access(current_settings().base_folder, aws=store.access, database=database)
    return open_destination(delivery.output, p.part(DataSource), access, store.opened, delivery.overwrite)


def prepare(p: Group, store: FinetuneStore, pinned: ModelSource | None = None) -> Run[PredictJob]:
    destination(p, store)  # a mistake in it shows before the work is paid for
    require_tag_for(store.opened, p.part(Outcome).tag, "prediction")
    target, execution = place(p)
    model = pinned or pin(p, store)
    kind = kind_of_model(model, store.opened, hub_token())
    kind.require_applicable(p.part(Predicting), model.name)
    rows = download(p.part(DataSource), Sampling(), store, unlabelled=kind.inputs, models=[model])
    _require_same_texts(model, rows, store)
    predicting = p.part(Predicting)
    key = predict_key(rows.id, model, predicting)
    shard_rows = p.part(Delivery).shard_rows
    job = PredictJob(store=store.uri, key=key, dataset=rows, model=model, predicting=predicting, shard_rows=shard_rows)
    return Run(job, execution, p, target, store)


def predict_and_report(run: Run[PredictJob]) -> RunResult:
    results = Results(predictions=predict_and_compare(run))
    return report(run, results, output=destination(run.parameters, run.store))


def predict_and_compare(run: Run[PredictJob]) -> PredictionsRef:
    predictions = predict_rows(run)
    return predictions.model_copy(update={"drift": look_for_drift(run, predictions)})


def predict_rows(run: Run[PredictJob]) -> PredictionsRef:
    for attempt in attempts(run, approved(run, check(run))):
        with attempt as nodes:
            predictions = predict(run, nodes)
    return predictions


batch = planned_flow("predict/batch", PredictParameters, prepare, predict_and_report)
