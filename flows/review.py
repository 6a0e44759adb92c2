"""The rows of a file that are most worth a person's time."""

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.coordinator.form_flow import planned_flow
from prefect_finetune.errors import InputError
from prefect_finetune.flows import predict
from prefect_finetune.kinds import kind_of
from prefect_finetune.report.result import RunResult
from prefect_finetune.run import Results, Run
from prefect_finetune.spec.forms import ReviewParameters
from prefect_finetune.spec.jobs import PredictJob
from prefect_finetune.store.index import resolve
from prefect_finetune.tasks import report, review


def prepare(p: ReviewParameters, store: FinetuneStore) -> Run[PredictJob]:
    model = resolve(store.opened, p.model, "model")
    info = store.opened.load(f"datasets/{model.as_model.dataset}").as_dataset.info
    if not (info.labels and kind_of(info.task).gives_classes):
        raise InputError(f'model: "{p.model}" gives no classes, so it has no label to suggest. Choose a classifier.')
    return predict.prepare(p.model_copy(update={"model": f"@{p.model.removeprefix('@')}"}), store)


def review_and_report(run: Run[PredictJob]) -> RunResult:
    assert isinstance(run.parameters, ReviewParameters)
    output = predict.destination(run.parameters, run.store)
    assert output
    predictions = predict.predict_rows(run)
    sheet = review(run, predictions, run.parameters.rows, output)
    return report(run, Results(predictions=predictions, review=sheet))


rows = planned_flow("review/rows", ReviewParameters, prepare, review_and_report)
