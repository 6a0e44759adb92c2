"""A teacher labels rows, and they become a dataset for a small model to learn."""

from typing import Any

from prefect.runtime import flow_run
from prefect.utilities.annotations import quote

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.blocks.endpoint import SCHEME, endpoint_at
from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.coordinator.form_flow import form_flow
from prefect_finetune.coordinator.preparing import pin
from prefect_finetune.coordinator.teachers import ask_model, method_for, own_labels
from prefect_finetune.data.choices import Choices
from prefect_finetune.errors import InputError
from prefect_finetune.flows import predict
from prefect_finetune.lineage.batches import input_of, own_columns, texts_in
from prefect_finetune.lineage.labelling import Labelled, Row, column_of_labels, in_these_spellings, labels_in
from prefect_finetune.report.publishing import name_output, publish
from prefect_finetune.report.result import DatasetResult, RunResult
from prefect_finetune.sources import config_of, kind_of_model
from prefect_finetune.spec.compute import Budget, Compute
from prefect_finetune.spec.forms import LabelParameters, PredictParameters
from prefect_finetune.spec.parameters import ModelChoice, Sampling
from prefect_finetune.spec.plans import Spend
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.store.replies import Replies, Reply
from prefect_finetune.store.tags import require_tag_for
from prefect_finetune.tasks import download
from prefect_finetune.tasks.label import ask_endpoint, label
from prefect_finetune.tasks.predict import write_table

_NO_LABELS = "labels: name those that the teacher chooses from, as in billing,delivery."
Asked = tuple[str, Choices, list[Reply | None], int]
"""The teacher's name, what it chose from, its replies, and how many of those are new."""


def _unvisited(argument: Any) -> Any:
    """Prefect would look through every row of a task's argument for futures."""
    return quote(argument)


def _labels_of_people(p: LabelParameters, data: DatasetRef, column: str | None, store: FinetuneStore) -> dict[Row, str]:
    own = p.part(DataSource).model_dump() | {"validation_data": None, "text_columns": data.text_columns}
    sources: list[dict[str, Any]] = [own | {"label_column": column}] if column else []
    sources += [{"data": p.validation_data}] if p.validation_data else []
    found: dict[Row, str] = {}
    for source in sources:
        classes = {} if source["data"].startswith("@") else {"kind": "classification"}
        dataset = download(DataSource.parse(source | classes), Sampling(), store, for_training=False)
        if len(dataset.info.text_columns) != len(data.info.text_columns):
            raise InputError("validation_data: it has another number of texts in a row than data. Check its columns.")
        found |= labels_in(store.opened, store.opened.load(f"datasets/{dataset.id}"))
    return found


def _ask_endpoint(p: LabelParameters, choices: Choices | None, rows: list[Row], store: FinetuneStore) -> Asked:
    if not choices:
        raise InputError(_NO_LABELS)
    endpoint = endpoint_at("teacher", p.teacher)
    texts = ["\n".join(row) for row in rows]
    replies, asked = ask_endpoint(endpoint, choices.instructions, _unvisited(texts), p, store)
    return endpoint.model, choices, replies, asked


def _ask_model(p: LabelParameters, choices: Choices | None, rows: list[Row], store: FinetuneStore) -> Asked:
    choice = ModelChoice(model=p.teacher, revision=p.revision, trust_remote_code=p.trust_remote_code)
    teacher = pin(choice, store)
    kind = kind_of_model(teacher, store.opened, hub_token())
    config = config_of(teacher, store.opened, hub_token())
    if not choices and (kind.generates or any(name.lower().startswith("entail") for name in own_labels(config))):
        raise InputError(_NO_LABELS)
    choices = choices or Choices.of(own_labels(config))
    method = method_for(kind, config, choices)

    def run_model(values: dict[str, Any]) -> tuple[Any, Spend]:
        shared = p.part(Compute).model_dump() | p.part(Budget).model_dump() | choice.model_dump()
        run = predict.prepare(PredictParameters.parse(shared | values), store, teacher)
        predictions = store.opened.load(f"predictions/{predict.predict_rows(run).id}")
        return own_columns(store.opened, predictions, store.opened.load(f"datasets/{run.job.dataset.id}")), run.spend

    replies = Replies(store.opened, [teacher.version, method.question])
    replies.read()
    return teacher.name, choices, *ask_model(method, rows, replies, run_model)


def label_rows(p: LabelParameters, store: FinetuneStore) -> RunResult:
    require_tag_for(store.opened, p.tag, "dataset")
    output = predict.destination(p, store)
    source = p.part(DataSource).model_copy(update={"label_column": None, "validation_data": None})
    data = download(source, Sampling(), store, unlabelled="texts")
    stored = store.opened.load(f"datasets/{data.id}")
    table = input_of(store.opened, stored)
    rows = texts_in(store.opened, stored, "test")
    column = column_of_labels(table, data.text_columns or [], p.label_column)
    by_people = _labels_of_people(p, data, column, store)
    if all(row in by_people for row in rows if any(row)):
        raise InputError("data: people have labelled every row, so a teacher has nothing to add. Train on it as it is.")

    names = p.labels or sorted(set(by_people.values()))
    choices = Choices.of(names) if names else None
    by_people = in_these_spellings(by_people, choices) if choices else {}
    questions = list(dict.fromkeys(row for row in [*by_people, *rows] if any(row)))
    ask = _ask_endpoint if p.teacher.startswith(SCHEME) else _ask_model
    teacher, choices, replies, asked = ask(p, choices, questions, store)
    labelled = Labelled(teacher, choices, rows, by_people, dict(zip(questions, replies, strict=True)), asked)
    dataset, labelling = label(_unvisited(labelled), data.source, store)
    if output:
        write_table(labelled.with_labels(table, column or p.label_column), output)
        labelling = labelling.model_copy(update={"output": output.place})

    result = RunResult(run=flow_run.name, dataset=DatasetResult.of(dataset), labelling=labelling)
    name_output(result, f"datasets/{dataset.id}", p.tag, store.opened)
    publish(result, [], store.opened, {"Data": data.source})
    return result


rows = form_flow("label/rows", LabelParameters, label_rows)
