"""The download step alone."""

from typing import Any

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.flows.form import form_flow
from prefect_finetune.spec.forms import DownloadParameters
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.tasks import download
from prefect_finetune.tasks.report import Report


@form_flow("download", DownloadParameters)
def dataset(p: DownloadParameters, store: FinetuneStore) -> dict[str, Any]:
    """Put a dataset in the store, for later runs to use as data=@ID."""
    made, report = download(p.part(DataSource), p.part(Sampling), store, p.refresh), Report(store)
    report.add_dataset(made)
    report.name(f"datasets/{made.id}", p.tag)
    return report.finish()
