"""`run` and `plan`: a deployment's flow, in this process."""

import logging
import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import click
from prefect.settings import get_current_settings

from prefect_finetune.cli.output import Output
from prefect_finetune.client.server import prefect_api
from prefect_finetune.coordinator.approval import confirmation_prompt
from prefect_finetune.coordinator.form_flow import plan as plan_flow
from prefect_finetune.deployments.catalog import with_parameters
from prefect_finetune.errors import InputError
from prefect_finetune.flows.selftest import run_on_target
from prefect_finetune.keys import digest
from prefect_finetune.launch.engine import import_ahead
from prefect_finetune.launch.forks import forking_engines
from prefect_finetune.planning.plan import require_feasible
from prefect_finetune.report.plan import offer_rows, plan_facts, plan_notes
from prefect_finetune.report.progress import console
from prefect_finetune.report.sections import describe_proposal
from prefect_finetune.report.sweep import planned_rows
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.forms import TargetTestParameters
from prefect_finetune.spec.plans import Plan
from prefect_finetune.spec.records import Verdict
from prefect_finetune.targets.base import LOCAL


class _Terminal(logging.Handler):
    """Prints above the progress bar: this package's messages and, if verbose, everyone's."""

    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self.verbose = verbose

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "bar_shows_it", False) and console.is_terminal:
            return
        if self.verbose or getattr(record, "finetune", False):
            is_warning = record.levelno == logging.WARNING
            trial = getattr(record, "trial", "")
            prefix = (f"[{trial}] " if trial else "") + ("Warning: " if is_warning else "")
            style = "yellow" if is_warning else None
            console.print(prefix + self.format(record), style=style, markup=False, emoji=False, soft_wrap=True)


def _set_up_logging(verbose: bool) -> None:
    logging.getLogger().handlers = [_Terminal(verbose)]
    if verbose:
        logging.getLogger("prefect.task_runs").setLevel(logging.DEBUG)


def _print_plan(plan: Plan, output: Output) -> None:
    output.line()
    output.facts(plan_facts(plan))
    for rows in filter(None, ([found.model_dump() for found in plan.checks], offer_rows(plan))):
        output.line()
        output.table(rows)
    if notes := plan_notes(plan):
        output.line("\n" + "\n".join(notes))


def _ask_here(question: Plan | Verdict) -> bool:
    output = Output(sys.stderr, as_json=False)
    if isinstance(question, Plan):
        _print_plan(question, output)
    else:
        output.line(describe_proposal(question))
    try:
        return click.confirm("Start?" if isinstance(question, Plan) else "Promote it?", err=True)
    except click.Abort:
        return False


def _has_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def _choose_where_to_ask(parameters: dict[str, Any]) -> None:
    asking = [name for name in ("confirm", "confirm_promotion") if parameters.get(name)]
    if _has_terminal():
        confirmation_prompt.set(_ask_here)
    elif asking and not get_current_settings().api.url:
        raise InputError(f"{asking[0]}: there is neither a terminal nor a Prefect UI to ask in. Leave it out.")


def _repeats_last_command(flow: str, parameters: dict[str, Any]) -> bool:
    """Then its work is likely to be cached. This command becomes the last."""
    file = get_current_settings().home / "finetune-last-command"
    command = digest([str(Path.cwd()), current_settings().store, flow, parameters])
    is_repeat = False
    with suppress(PermissionError):  # it is another user's, in a home that a team shares
        is_repeat = file.exists() and file.read_text() == command
        file.write_text(command)
    return is_repeat


def run_flow(name: str, values: dict[str, Any], output: Output, api: AbstractContextManager[None]) -> None:
    """`api` is from `starting_api`."""
    flow, parameters = with_parameters(name, values)
    _set_up_logging(output.verbose)
    _choose_where_to_ask(parameters)
    with forking_engines():
        if not (get_current_settings().api.url or _repeats_last_command(flow.deployment, parameters)):
            import_ahead()  # while the temporary server starts
        with api:
            returned = flow(**parameters)
    result = flow.result_type.model_validate(returned)
    output.line()
    if rows := result.table():
        output.table(rows)
        output.line()
    output.facts(result.facts())
    output.result(returned)


def run_target_test(name: str, values: dict[str, Any], output: Output) -> None:
    parameters = TargetTestParameters.parse({"confirm": _has_terminal() and name != LOCAL} | values | {"target": name})
    _set_up_logging(output.verbose)
    _choose_where_to_ask(parameters.model_dump())
    try:
        with prefect_api():
            run_on_target(parameters, output.partial)
    finally:
        output.table(output.partial.get("checks", []))
    output.result(output.partial)


def show_plan(name: str, values: dict[str, Any], output: Output, api: AbstractContextManager[None]) -> None:
    flow, parameters = with_parameters(name, values)
    _set_up_logging(output.verbose)
    with api:
        output.partial = plan_flow(flow, parameters)
    if "trials" in output.partial:
        output.table(planned_rows(output.partial))
        if errors := [trial["error"] for trial in output.partial["trials"] if trial["error"]]:
            raise InputError(f"{len(errors):,} of the trials would fail. {errors[0]}")
    else:
        plan = Plan.model_validate(output.partial)
        _print_plan(plan, output)
        require_feasible(plan)
    output.result(output.partial)
