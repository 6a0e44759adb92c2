"""`finetune/auto`: choose the kind, the base model and the recipe from the data, and then run the usual pipeline."""

from dataclasses import replace

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.flows import finetune
from prefect_finetune.flows.coordinator import pin, place
from prefect_finetune.flows.form import planned_flow
from prefect_finetune.flows.sizing import card_of, profile_of
from prefect_finetune.formatting import run_command, show_value
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.sizing import Allowance
from prefect_finetune.remote.run import Run
from prefect_finetune.report.progress import log
from prefect_finetune.spec.forms import FORMS, AutoParameters
from prefect_finetune.spec.parameters import Budget, Prompting, Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.records import Advice, Choice
from prefect_finetune.tasks import download
from prefect_finetune.tasks.check import size_of
from prefect_finetune.work import Train


def prepare(p: AutoParameters, store: FinetuneStore) -> Run[Train]:
    target, execution = place(p)
    given = pin(p, store) if p.model else None
    dataset = download(p.part(DataSource), p.part(Sampling), store, models=[given] if given else [])
    finetune.require_train_split(dataset.info)
    kind, budget = kind_of(dataset.info.task), p.part(Budget)
    allowance = Allowance.of(budget, card_of(target, execution, budget, store))
    form, asked = FORMS[kind.task], p.model_dump(exclude_defaults=True, exclude={"preset"})
    size = size_of(given, dataset, Prompting(), store) if given else None
    choices = kind.advise(profile_of(dataset, store), allowance, size)

    values = {name: value for name, value in asked.items() if name in form.model_fields}
    values |= {choice.name: choice.value for choice in choices}
    choices.insert(0, Choice(name="deployment", value=f"finetune/{kind.task}", reason=f"The data holds {kind.holds}."))
    advice = Advice(choices=choices, command=run_command(kind.task, values))
    for choice in choices:
        log(f"Chose {choice.name}={show_value(choice.value)}. {choice.reason}")
    log(f"The same run, spelled out: {advice.command}")
    run = finetune.prepare(
        form.parse(values), store, pin=lambda *asked: given or pin(*asked), download=lambda *_, **__: dataset
    )
    return replace(run, advice=advice)


auto = planned_flow("finetune/auto", AutoParameters, prepare, finetune.finetune)
