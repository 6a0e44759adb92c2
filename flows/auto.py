"""`finetune/auto`: choose the kind, the base model and the recipe from the data, and then run the usual pipeline."""

from dataclasses import replace

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.profile import profile
from prefect_finetune.flows import finetune
from prefect_finetune.flows.coordinator import pin, place
from prefect_finetune.flows.form import planned_flow
from prefect_finetune.formatting import run_command, show_value
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.sizing import Allowance, BaseModel
from prefect_finetune.remote.run import Run
from prefect_finetune.report.progress import log
from prefect_finetune.spec.forms import FORMS, AutoParameters
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.parameters import Budget, Recipe, Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.records import Advice, Choice
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.tasks import download
from prefect_finetune.tasks.check import measure
from prefect_finetune.work import Train


def _size_of(
    model: ModelSource, p: AutoParameters, dataset: DatasetRef, execution: Execution, store: FinetuneStore
) -> BaseModel:
    recipe = FORMS[kind_of(dataset.info.task).task].parse({"data": p.data, "max_length": None}).part(Recipe)
    size = measure(Train(dataset=dataset, model=model, recipe=recipe, execution=execution), store)
    return BaseModel(str(p.model), size.parameters, size.active_parameters, size.max_length)


def prepare(p: AutoParameters, store: FinetuneStore) -> Run[Train]:
    _, execution = place(p)
    dataset = download(p.part(DataSource), p.part(Sampling), store, by_content=True)
    finetune.require_train_split(dataset.info)
    kind, allowance = kind_of(dataset.info.task), Allowance.of(p.part(Budget), bool(execution.compute.gpus))
    found = profile(store.opened, store.opened.load(f"datasets/{dataset.id}"), kind.read_by_a_model)
    given = pin(p, store) if p.model else None
    choices = kind.advise(found, allowance, _size_of(given, p, dataset, execution, store) if given else None)

    form, asked = FORMS[kind.task], p.model_dump(exclude_defaults=True, exclude={"preset"})
    values = {name: value for name, value in asked.items() if name in form.model_fields}
    if dataset.was_split and not (p.split_by or p.time_column):
        reason = "A row then stays in its split as the data grows, so that later models compare fairly."
        choices.append(Choice(name="split_by", value="content", reason=reason))
    values |= {choice.name: choice.value for choice in choices}
    choices.insert(0, Choice(name="deployment", value=f"finetune/{kind.task}", reason=f"The data holds {kind.holds}."))
    advice = Advice(choices=choices, command=run_command(kind.task, values))
    for choice in choices:
        log(f"Chose {choice.name}={show_value(choice.value)}. {choice.reason}")
    log(f"The same run, spelled out: {advice.command}")
    run = finetune.prepare(
        form.parse(values), store, pin=lambda *asked: given or pin(*asked), download=lambda *_: dataset
    )
    return replace(run, advice=advice)


auto = planned_flow("finetune/auto", AutoParameters, prepare, finetune.finetune)
