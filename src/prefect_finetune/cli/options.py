"""Options that several commands share."""

import json
from collections.abc import Iterable
from typing import Any

import click

from prefect_finetune.errors import InputError

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object; all else goes to stderr.")
parameter_option = click.option(
    "--param", "-p", "parameters", multiple=True, metavar="NAME=VALUE", help="As in `prefect deployment run`."
)


def parse_parameters(pairs: Iterable[str]) -> dict[str, Any]:
    """As Prefect's `--param` does: a value is JSON if it can be, and text otherwise."""
    values = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not name or not equals:
            raise InputError(f'"{pair}" is not a parameter. Write it as NAME=VALUE.')
        try:
            values[name] = json.loads(text)
        except ValueError:
            values[name] = text
    return values
