"""A request from start to end: what has changed, the work, the gate and the report."""

from dataclasses import replace
from typing import Any

from prefect.runtime import flow_run

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.data.models import stored_model
from prefect_finetune.errors import InputError
from prefect_finetune.flows.coordinator import Request, fulfil
from prefect_finetune.keys import evaluate_key
from prefect_finetune.lineage.gate import choose_metric, holder_of
from prefect_finetune.lineage.series import Series
from prefect_finetune.spec.orders import Order, Results
from prefect_finetune.spec.parameters import Outcome, Promotion
from prefect_finetune.spec.verdicts import Verdict
from prefect_finetune.store import Artifact
from prefect_finetune.store.tags import read_tag
from prefect_finetune.tasks.cache import find
from prefect_finetune.tasks.monitor import say
from prefect_finetune.tasks.promote import promote, verdict_exhibit
from prefect_finetune.tasks.report import Report


def carry_out(request: Request, store: FinetuneStore) -> dict[str, Any]:
    request, report = with_the_holder(request, store), Report(store)
    order = request.order
    if series := order.recipe and Series(store.opened, request.parameters, order):
        report.result["changes"] = series.changes()
        for part, change in report.result["changes"].items():
            say(f"The {part} has changed since the run {series.since}: {change}.")
    results = fulfil(request, store)
    if series and series.since and not (report.result["changes"] or request.attempts):
        say(f"Neither the data nor the model has changed since the run {series.since}, so no machine starts.")
    report.add_results(order, results, request.parameters.part(Outcome).tag, request.output)
    if request.parameters.part(Promotion).promote:
        verdict = through_the_gate(request, results, store)
        report.result["promotion"] = verdict.model_dump()
        report.exhibits.insert(0, verdict_exhibit(verdict))
    if series:
        series.record(flow_run.name)
    report.result |= {"attempts": [each.model_dump() for each in request.attempts], "spend": request.spend.model_dump()}
    return report.finish()


def _holding(order: Order, holder: Artifact | None) -> Order:
    return order.model_copy(update={"holder": holder and stored_model(holder, order.model.trust_remote_code)})


def with_the_holder(request: Request, store: FinetuneStore) -> Request:
    """Refuse a promotion that could not be decided, before any work is paid for."""
    order, rules = request.order, request.parameters.part(Promotion)
    if not rules.promote:
        return request
    if not order.recipe and order.model.kind != "stored":
        raise InputError("promote: only a stored model can hold a tag. Give the model as @ID, or leave promote out.")
    if (
        choose_metric("promote_metric", rules.promote_metric, order.dataset.info) == "rouge_l"
        and not order.scoring.answers
    ):
        raise InputError("promote_metric: rouge_l needs answers, and answer_rows is 0. Raise it.")
    holder = holder_of(store.opened, rules.promote, read_tag(store.opened, rules.promote), order.dataset.info)
    return replace(request, order=_holding(order, holder))


def through_the_gate(request: Request, results: Results, store: FinetuneStore) -> Verdict:
    model = results.model

    def score(holder: Artifact) -> Artifact:
        """It was scored beside the candidate, unless the tag has moved since."""
        order = _holding(request.order, holder).for_the_holder(model.training.max_length if model else None)
        key = evaluate_key(order.dataset.id, order.model, order.scoring)
        while not (found := find(store.opened, key, order.execution).artifact):
            fulfil(replace(request, order=order), store)
        return found

    assert results.evaluation
    model_id, rules = model.id if model else request.order.model.version, request.parameters.part(Promotion)
    return promote(model_id, results.evaluation.id, rules, score, store)
