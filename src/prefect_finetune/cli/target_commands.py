"""The `target` subcommands."""

import click

from prefect_finetune.cli.options import json_option, parameter_option, parse_parameters
from prefect_finetune.cli.output import reporting


@click.group()
def target() -> None:
    """Manage the places where jobs run."""


@target.command("add")
@click.argument("kind", type=click.Choice(["ecs", "slurm", "ssh", "docker", "local"]))
@click.argument("name")
@parameter_option
@json_option
def target_add(kind: str, name: str, parameters: tuple[str, ...], as_json: bool) -> None:
    """Save a target, or change fields of one, and create its work pool. Each -p sets a field of its block.

    \b
    prefect-finetune target add ecs aws -p cluster=gpus -p image=IMAGE
    prefect-finetune target add slurm hpc -p partition=gpu -p time_limit=4:00:00
    prefect-finetune target add ssh lab -p hosts=gpu1,gpu2
    prefect-finetune target add docker box -p image=IMAGE -p max_gpus=2
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli.targets import add

        add(kind, name, parse_parameters(parameters), output)


@target.command("ls")
@json_option
def target_ls(as_json: bool) -> None:
    """List the targets.

    \b
    prefect-finetune target ls
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli.targets import list_all

        list_all(output)


@target.command("check")
@click.argument("name", required=False)
@json_option
def target_check(name: str | None, as_json: bool) -> None:
    """Find what would fail a run on a target, without renting anything. With no name: that of GPU runs.

    \b
    prefect-finetune target check hpc
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli.targets import check

        check(name, output)


@target.command("rm")
@click.argument("name")
@json_option
def target_rm(name: str, as_json: bool) -> None:
    """Remove a target and its deployment. Its work pool, its runs and its machines stay.

    \b
    prefect-finetune target rm hpc
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli.targets import remove

        remove(name, output)
