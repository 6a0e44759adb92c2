"""Showing a run's plan before anything is rented, and waiting for a person's yes if the run asks for one."""

import logging
from collections.abc import Callable
from contextvars import ContextVar

from prefect.exceptions import FlowPauseTimeout
from prefect.flow_runs import pause_flow_run
from prefect.input import RunInput
from pydantic import Field

from prefect_finetune.errors import Cancelled
from prefect_finetune.planning.plan import require_feasible
from prefect_finetune.report.plan import cost_markdown, describe_quote, publish_plan
from prefect_finetune.report.progress import log
from prefect_finetune.run import AnyRun
from prefect_finetune.spec.jobs import SelfTestJob
from prefect_finetune.spec.plans import Plan

_PAUSE_SECONDS = 3600


class Confirmation(RunInput):
    start: bool = Field(default=True, description="Resume starts the work. Switch this off to cancel the run instead.")


def ask_in_the_ui(plan: Plan) -> bool:
    log("The run is paused. To approve its plan, choose Resume in its menu in the Prefect UI.")
    form = Confirmation.with_initial_data(description=cost_markdown(plan))
    try:
        answer = pause_flow_run(wait_for_input=form, timeout=_PAUSE_SECONDS, poll_interval=1)
    except FlowPauseTimeout:
        raise Cancelled("Nobody confirmed the plan within an hour, so nothing was started.") from None
    return isinstance(answer, Confirmation) and answer.start


confirmation_prompt: ContextVar[Callable[[Plan], bool]] = ContextVar("confirmation_prompt", default=ask_in_the_ui)
"""The command line puts a prompt here when it has a terminal."""


def approved(run: AnyRun, plan: Plan) -> Plan:
    """Return the plan if it can be carried out and may be."""
    # Nobody knows the time and the cost of a recipe that auto has chosen.
    shows_offers = run.target.is_remote or bool(run.budget.confirm or run.advice) or isinstance(run.job, SelfTestJob)
    publish_plan(plan, with_offers=shows_offers)
    require_feasible(plan)
    for found in [*plan.checks, *plan.findings]:
        if found.status == "warning":
            log(found.message, logging.WARNING)
    if plan.has_work and shows_offers:
        log(" ".join([f"Plan: {describe_quote(plan.offers[0])}.", *plan.notes]))
    if plan.has_work and run.budget.confirm and not confirmation_prompt.get()(plan):
        raise Cancelled("The plan was declined, so nothing was started.")
    return plan
