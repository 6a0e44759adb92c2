"""Standard output holds a command's result and nothing else; the exit status says how it ended."""

import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TextIO

from prefect_finetune.cli.noise import hush
from prefect_finetune.collector import collect_rarely
from prefect_finetune.errors import FinetuneError, Interrupted, TargetError, causes, naming_full_disks, printable


@dataclass
class Output:
    stream: TextIO
    as_json: bool
    verbose: bool = False
    partial: dict[str, Any] = field(default_factory=dict)
    """What a command found before it failed, which the JSON object keeps beside the error."""

    def aside(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def facts(self, lines: dict[str, str]) -> None:
        for title, text in lines.items():
            self.line(f"{title + ':':<13}{text}")

    def line(self, text: str = "") -> None:
        print(printable(text), file=sys.stderr if self.as_json else self.stream, flush=True)

    def table(self, rows: Sequence[dict[str, str]]) -> None:
        from rich.cells import cell_len, set_cell_size  # some letters are two columns wide

        lines = [list(map(printable, cells)) for cells in [*rows[:1], *(row.values() for row in rows)]]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        for cells in lines:
            self.line("  ".join(set_cell_size(cell, width) for cell, width in zip(cells, widths, strict=True)).rstrip())

    def result(self, value: dict[str, Any]) -> None:
        if self.as_json:
            print(json.dumps(value, indent=2, allow_nan=False), file=self.stream, flush=True)


def describe_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


def _expected(error: BaseException) -> FinetuneError | None:
    if isinstance(error, FinetuneError):
        return error
    if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "TerminationSignal":
        return Interrupted("Stopped. The same command continues from where it got to.")
    for cause in causes(error):
        if type(cause).__name__ == "PrefectHTTPStatusError" and cause.response.status_code in (401, 403):  # type: ignore[attr-defined]
            return TargetError(
                "The Prefect API wants other credentials. Set PREFECT_API_AUTH_STRING to your server's "
                "USER:PASSWORD, or run `prefect cloud login`."
            )
        if type(cause).__module__.startswith("httpx") or type(cause).__name__ == "PrefectHTTPStatusError":
            return TargetError(f"The Prefect API failed: {cause}. Check PREFECT_API_URL and its server.")
    return None


@contextmanager
def reporting(as_json: bool, verbose: bool = False) -> Iterator[Output]:
    hush(verbose)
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
            kind, message = (known.kind, str(known)) if known else (type(error).__name__, str(error))
            output.result(output.partial | {"error": {"kind": kind, "message": message}})
            if known is None:
                raise
            print(f"Error: {known}", file=sys.stderr)
            sys.exit(known.exit_status)
