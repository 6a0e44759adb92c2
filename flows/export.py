"""A stored model as ONNX or GGUF."""

from prefect.runtime import flow_run

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.coordinator.form_flow import form_flow
from prefect_finetune.data.models import stored_model
from prefect_finetune.data.scratch import filling, require_unused
from prefect_finetune.flows.evaluate import rows_to_score
from prefect_finetune.report.export import ExportResult
from prefect_finetune.report.publishing import name_output, publish
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.exports import Exporting
from prefect_finetune.spec.forms import ExportParameters
from prefect_finetune.spec.parameters import Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.records import Section
from prefect_finetune.store.index import resolve
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import export


def export_and_copy(p: ExportParameters, store: FinetuneStore) -> ExportResult:
    folder = current_settings().path(p.output) if p.output else None
    if folder:
        require_unused(folder)
    source = stored_model(resolve(store.opened, p.model, "model"), p.trust_remote_code)
    rows = rows_to_score(p.part(DataSource), Sampling(), source, store) if p.data else None
    made = export(source, p.part(Exporting), store, p.refresh, rows)
    result = ExportResult.of(flow_run.name, source.version, made)
    if folder:
        with filling(folder) as partial:
            store.opened.fetch(store.opened.load(f"exports/{result.export.id}"), partial)
        result.output = str(folder)
    return result


def _export_and_report(p: ExportParameters, store: FinetuneStore) -> ExportResult:
    require_tag_for(store.opened, p.tag, "export")
    result = export_and_copy(p, store)
    name_output(result, f"exports/{result.export.id}", p.tag, store.opened)
    scores = Section(key="metrics", description="The export beside its model", format="table", data=result.table())
    publish(result, [scores], store.opened)
    return result


model = form_flow("export/model", ExportParameters, _export_and_report)
model.result_type = ExportResult
