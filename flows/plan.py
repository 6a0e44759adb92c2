"""A deployment's plan, with nothing trained and nothing rented."""

from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.errors import InputError
from prefect_finetune.flows.form import FormFlow, ending_in_a_state
from prefect_finetune.flows.pipeline import with_the_holder
from prefect_finetune.tasks.plan import make_plan, publish_plan


def plan(planned: FormFlow, parameters: dict[str, Any]) -> dict[str, Any]:
    if not (planned.request or planned.plan):
        raise InputError(f"{planned.name} trains nothing and rents nothing, so it has no plan. Just run it.")

    def body(store: FinetuneStore) -> dict[str, Any]:
        if planned.plan:
            return planned.plan(planned.form.parse(parameters), store)
        assert planned.request
        request = with_the_holder(planned.request(planned.form.parse(parameters), store), store)
        made = make_plan(request.order, request.budget, request.target, store)
        publish_plan(made, with_offers=True)
        return made.model_dump()

    @flow(name="plan", persist_result=False, result_serializer="json")
    def run() -> State[Any]:
        return ending_in_a_state(body)

    result: dict[str, Any] = run(return_state=True).result()  # type: ignore[assignment]
    return result
