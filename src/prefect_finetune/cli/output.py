"""What all commands share. Standard output holds a result and nothing else, and the exit status says how it ended."""

import io
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import wraps
from typing import Any, TextIO

import click

from prefect_finetune.collector import collect_rarely
from prefect_finetune.errors import (
    FinetuneError,
    InputError,
    Interrupted,
    TargetError,
    causes,
    naming_full_disks,
    printable,
)
from prefect_finetune.formatting import parse_value


@dataclass
class Output:
    stream: TextIO
    as_json: bool
    verbose: bool = False
    partial: dict[str, Any] = field(default_factory=dict)
    """What a command found before it failed, which the JSON object keeps beside the error."""

    def aside(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.aside(f"Warning: {warning}")

    def relay(self, event: Any) -> None:
        """Show an engine's warnings, and with --verbose all its notes."""
        if event.event == "note" and (self.verbose or event.level == "warning"):
            self.aside(event.message)

    def facts(self, lines: dict[str, str]) -> None:
        for title, text in lines.items():
            self.line(f"{title + ':':<13}{text}")

    def line(self, text: str = "") -> None:
        print(printable(text), file=sys.stderr if self.as_json else self.stream, flush=True)

    def table(self, rows: Sequence[dict[str, str]]) -> None:
        from rich.console import Console
        from rich.table import Table

        if not rows:
            return
        grid = Table(*map(printable, rows[0]), box=None, pad_edge=False)
        for row in rows:
            grid.add_row(*map(printable, row.values()))
        text = io.StringIO()
        Console(file=text, width=10**6, color_system=None, markup=False, emoji=False).print(grid)
        for line in text.getvalue().splitlines():
            self.line(line.rstrip())

    def result(self, value: dict[str, Any]) -> None:
        if self.as_json:
            print(json.dumps(value, indent=2, allow_nan=False), file=self.stream, flush=True)


def describe_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


def _expected(error: BaseException) -> FinetuneError | None:
    if isinstance(error, FinetuneError):
        return error
    import httpx
    from prefect.exceptions import TerminationSignal

    if isinstance(error, KeyboardInterrupt | TerminationSignal):
        return Interrupted.by_the_user()
    for cause in causes(error):
        if isinstance(cause, httpx.HTTPStatusError) and cause.response.status_code in (401, 403):
            return TargetError(
                "The Prefect API wants other credentials. Set PREFECT_API_AUTH_STRING to your server's "
                "USER:PASSWORD, or run `prefect cloud login`."
            )
        if isinstance(cause, httpx.HTTPError):
            return TargetError(f"The Prefect API failed: {cause}. Check PREFECT_API_URL and its server.")
    return None


@contextmanager
def reporting(as_json: bool, verbose: bool = False) -> Iterator[Output]:
    silence_libraries(verbose)
    collect_rarely()
    # Libraries and child processes write to descriptor 1 directly, so it is the descriptor that moves.
    with os.fdopen(os.dup(1), "w", errors="backslashreplace") as stream:
        os.dup2(2, 1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        output = Output(stream, as_json, verbose)
        try:
            with naming_full_disks("the Prefect home or the temporary folder"):
                yield output
        except BaseException as error:
            known = _expected(error)
            cause = known or error
            output.result(output.partial | {"error": {"kind": type(cause).__name__, "message": str(cause)}})
            if known is None:
                raise
            print(f"Error: {known}", file=sys.stderr)
            sys.exit(known.exit_status)


_QUIET = {
    "PYTHONWARNINGS": "ignore",
    "HF_HUB_VERBOSITY": "error",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "DATASETS_VERBOSITY": "critical",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def silence_libraries(verbose: bool) -> None:
    """Keep libraries' warnings and bars out of the output, here and in child processes. The user's variables win."""
    if not (verbose or sys.warnoptions):
        warnings.simplefilter("ignore")
        logging.getLogger("EventsWorker").setLevel(logging.ERROR)  # Prefect's, which reports its queue at the exit
    quiet = {} if verbose else dict(_QUIET)
    if not sys.stderr.isatty():
        quiet |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    os.environ.update(quiet | dict(os.environ))


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object; all else goes to stderr.")
verbose_option = click.option("--verbose", "-v", is_flag=True, help="Also show Prefect's and the libraries' messages.")
parameter_option = click.option(
    "--param", "-p", "parameters", multiple=True, metavar="NAME=VALUE", help="As in `prefect deployment run`."
)


def reported(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--json`, and call it within `reporting` with an `output`. It may have `verbose_option`."""

    @json_option
    @wraps(command)
    def run(as_json: bool, verbose: bool = False, **arguments: Any) -> None:
        with reporting(as_json, verbose) as output:
            command(**arguments, output=output)

    return run


def parse_parameters(pairs: Iterable[str]) -> dict[str, Any]:
    values = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not name or not equals:
            raise InputError(f'"{pair}" is not a parameter. Write it as NAME=VALUE.')
        values[name] = parse_value(text)
    return values
