"""Waiting for a person's yes, if the run asks for one: to its plan, or to its promotion."""

import logging
from collections.abc import Callable
from contextvars import ContextVar

from prefect.context import TaskRunContext
from prefect.exceptions import FlowPauseTimeout
from prefect.flow_runs import pause_flow_run
from prefect.input import RunInput
from pydantic import Field

from prefect_finetune.errors import Cancelled, InputError
from prefect_finetune.formatting import literal
from prefect_finetune.lineage.gate import Answer
from prefect_finetune.planning.plan import require_feasible
from prefect_finetune.report.plan import cost_markdown, describe_quote, publish_plan
from prefect_finetune.report.progress import log
from prefect_finetune.report.sections import describe_proposal
from prefect_finetune.run import AnyRun
from prefect_finetune.spec.jobs import SelfTestJob
from prefect_finetune.spec.plans import Plan
from prefect_finetune.spec.records import Verdict

_HOUR = 3600
_WEEK = 7 * 24 * _HOUR


class Confirmation(RunInput):
    start: bool = Field(default=True, description="Resume starts the work. Switch this off to cancel the run instead.")


class Approval(RunInput):
    promote: bool = Field(default=True, description="Resume moves the tag. Switch this off to leave it where it is.")


def _pause(form: type[RunInput], seconds: int, poll_seconds: int, unanswered: str) -> RunInput:
    if TaskRunContext.get():
        raise InputError("confirm: a step that was submitted cannot wait for a person. Call it directly.")
    log("The run is paused. To answer, choose Resume in its menu in the Prefect UI.")
    try:
        return pause_flow_run(wait_for_input=form, timeout=seconds, poll_interval=poll_seconds)
    except FlowPauseTimeout:
        raise Cancelled(unanswered) from None


def ask_in_the_ui(question: Plan | Verdict) -> bool:
    if isinstance(question, Plan):
        form = Confirmation.with_initial_data(description=cost_markdown(question))
        answer = _pause(form, _HOUR, 1, "Nobody confirmed the plan within an hour, so nothing was started.")
        return isinstance(answer, Confirmation) and answer.start
    approval = Approval.with_initial_data(description=literal(describe_proposal(question)))
    answer = _pause(approval, _WEEK, 3, "Nobody approved the promotion within a week. Run again to be asked again.")
    return isinstance(answer, Approval) and answer.promote


Prompt = Callable[[Plan | Verdict], bool]
confirmation_prompt: ContextVar[Prompt] = ContextVar("confirmation_prompt", default=ask_in_the_ui)
"""The command line puts a prompt here when it has a terminal."""


def answer_to(proposal: Verdict) -> Answer | None:
    """Nobody is asked about a model that the gate would not promote."""
    return Answer(proposal.holder, confirmation_prompt.get()(proposal)) if proposal.promoted else None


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
