"""`run`: a deployment's flow, in this process."""

import logging
import os
import warnings
from typing import Any

from prefect_finetune.cli.output import Output
from prefect_finetune.cli.server import prefect_api
from prefect_finetune.deployments.catalog import find_deployment
from prefect_finetune.tasks.monitor import console
from prefect_finetune.tasks.summary import facts, score_rows


class _Terminal(logging.Handler):
    """Prints above the progress bar: this package's messages and, if verbose, everyone's."""

    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self.verbose = verbose

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "bar_shows_it", False) and console.is_terminal:
            return
        if self.verbose or getattr(record, "finetune", False):
            prefix, style = ("Warning: ", "yellow") if record.levelno == logging.WARNING else ("", None)
            console.print(prefix + self.format(record), style=style, markup=False, emoji=False, soft_wrap=True)


def _set_up_logging(verbose: bool) -> None:
    logging.getLogger().handlers = [_Terminal(verbose)]
    if verbose:
        logging.getLogger("prefect.task_runs").setLevel(logging.DEBUG)
        return
    warnings.simplefilter("ignore")
    os.environ.setdefault("DATASETS_VERBOSITY", "critical")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not console.is_terminal:
        disable_progress_bars()


def run_flow(name: str, values: dict[str, Any], output: Output, verbose: bool) -> None:
    deployment = find_deployment(name)
    parameters = deployment.flow.validate_parameters(deployment.parameters | values)
    _set_up_logging(verbose)
    with prefect_api():
        result = deployment.flow(**parameters)
    output.line()
    if rows := score_rows(result):
        output.table(rows)
        output.line()
    for title, text in facts(result).items():
        output.line(f"{title + ':':<13}{text}")
    output.result(result)
