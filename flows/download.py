"""The download step alone."""

from prefect.runtime import flow_run

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.coordinator.form_flow import form_flow
from prefect_finetune.report.publishing import name_output, publish
from prefect_finetune.report.result import DatasetResult, RunResult
from prefect_finetune.spec.forms import DownloadParameters
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import download


def _download(p: DownloadParameters, store: FinetuneStore) -> RunResult:
    require_tag_for(store.opened, p.tag, "dataset")
    made = download(p.part(DataSource), p.part(Sampling), store, p.refresh)
    result = RunResult(run=flow_run.name, dataset=DatasetResult.of(made))
    name_output(result, f"datasets/{made.id}", p.tag, store.opened)
    publish(result, [], store.opened)
    return result


dataset = form_flow("download/dataset", DownloadParameters, _download)
