"""The drift task: are these rows like those that the model was scored on?"""

import logging

from prefect.runtime import flow_run

from prefect_finetune.lineage.drift import drift_of
from prefect_finetune.report.drift import describe_drift
from prefect_finetune.report.events import emit
from prefect_finetune.report.progress import log
from prefect_finetune.run import Run
from prefect_finetune.spec.jobs import PredictJob
from prefect_finetune.spec.parameters import ModelChoice
from prefect_finetune.spec.references import Drift, PredictionsRef
from prefect_finetune.tasks.base import step


@step("drift")
def look_for_drift(run: Run[PredictJob], predictions: PredictionsRef) -> Drift | None:
    store = run.store.opened
    drift = drift_of(store, store.load(f"predictions/{predictions.id}"))
    if drift and drift.detected:
        log(describe_drift(drift), logging.WARNING)
        model = run.job.model.version
        facts = {"model": model, "predictions": predictions.uri, "run": flow_run.name}
        name = run.parameters.part(ModelChoice).model.removeprefix("@")
        emit("drift.detected", "model", model, drift.model_dump() | facts, name)
    return drift
