"""The `target` subcommands."""

import click

from prefect_finetune.cli.output import Output, parameter_option, parse_parameters, reported, verbose_option
from prefect_finetune.targets import BLOCKS


@click.group()
def target() -> None:
    """Manage the places where jobs run."""


@target.command("add")
@click.argument("backend", type=click.Choice(list(BLOCKS)))
@click.argument("name")
@parameter_option
@reported
def target_add(backend: str, name: str, parameters: tuple[str, ...], output: Output) -> None:
    """Save a target, or change fields of one. Each -p sets a field of its block.

    \b
    prefect-finetune target add ecs aws -p cluster=gpus -p image=IMAGE
    prefect-finetune target add slurm hpc -p partition=gpu -p time_limit=4:00:00
    prefect-finetune target add ssh lab -p hosts=gpu1,gpu2
    prefect-finetune target add docker box -p image=IMAGE -p max_gpus=2
    prefect-finetune target add sky clouds -p clouds=gcp,lambda,runpod
    prefect-finetune target add kubernetes k8s -p image=IMAGE -p secret=store-keys
    """
    from prefect_finetune.cli.targets import add

    add(backend, name, parse_parameters(parameters), output)


@target.command("ls")
@reported
def target_ls(output: Output) -> None:
    """List the targets, and the machines that SkyPilot has rented for them.

    \b
    prefect-finetune target ls
    """
    from prefect_finetune.cli.targets import list_all

    list_all(output)


@target.command("check")
@click.argument("name", required=False)
@reported
def target_check(name: str | None, output: Output) -> None:
    """Find what would fail a run on a target, without renting anything. With no name: that of GPU runs.

    \b
    prefect-finetune target check hpc
    """
    from prefect_finetune.cli.targets import check

    check(name, output)


@target.command("test")
@click.argument("name")
@parameter_option
@reported
@verbose_option
def target_test(name: str, parameters: tuple[str, ...], output: Output) -> None:
    """Run the quick self-test as a real job on a target. It shows the price first, and in a terminal it asks.

    Each -p sets a parameter of machines and money, such as gpus, nodes or max_price. `checks` names the checks to make.

    \b
    prefect-finetune target test aws -p gpus=2
    prefect-finetune target test hpc -p nodes=2 -p checks=collectives,fsdp
    """
    from prefect_finetune.cli.run import run_target_test

    run_target_test(name, parse_parameters(parameters), output)


@target.command("rm")
@click.argument("name")
@reported
def target_rm(name: str, output: Output) -> None:
    """Remove a target, and end the machines that SkyPilot has rented for it. All else stays.

    \b
    prefect-finetune target rm hpc
    """
    from prefect_finetune.cli.targets import remove

    remove(name, output)
