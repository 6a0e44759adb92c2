"""The `prefect-finetune` command. Each subcommand imports what it needs, so that `--help` is instant."""

import click

from prefect_finetune import __version__
from prefect_finetune.cli import aws_commands, store_commands
from prefect_finetune.cli.options import json_option, parameter_option, parse_parameters
from prefect_finetune.cli.output import reporting


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def main() -> None:
    """Fine-tune Hugging Face models on your own machines, with Prefect."""


for _command in (aws_commands.aws, *store_commands.commands.commands.values()):
    main.add_command(_command)


@main.command()
@click.argument("name")
@parameter_option
@json_option
@click.option("--verbose", "-v", is_flag=True, help="Also show Prefect's and the libraries' messages.")
def run(name: str, parameters: tuple[str, ...], as_json: bool, verbose: bool) -> None:
    """Run a deployment's flow here and now, with no server to set up. NAME may also be a parameter file.

    \b
    prefect-finetune run demo
    prefect-finetune run glue -p task=rte -p gpus=2
    prefect-finetune run instruct -p data=chats.jsonl -p tag=helper
    prefect-finetune run predict -p model=@helper -p data=questions.csv -p output=answers.csv
    prefect-finetune run text -p data=tickets.csv -p promote=production
    prefect-finetune run sweep -p 'grid=lr=2e-5,5e-5' -p seeds=1,2,3
    prefect-finetune run dolly -p model=EleutherAI/pythia-2.8b
    prefect-finetune run evaluate/model -p model=@3f9a -p task=rte --json
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli.run import run_flow

        run_flow(name, parse_parameters(parameters), output, verbose)


@main.command()
@click.argument("name")
@parameter_option
@json_option
def plan(name: str, parameters: tuple[str, ...], as_json: bool) -> None:
    """Show a run's checks, cache hits, machines and estimated cost. It trains nothing and rents nothing.

    \b
    prefect-finetune plan glue -p gpus=2 -p max_price=4
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli.run import show_plan

        show_plan(name, parse_parameters(parameters), output)


@main.command()
@click.argument("file")
@parameter_option
@json_option
def inspect(file: str, parameters: tuple[str, ...], as_json: bool) -> None:
    """Show how a data file or folder is read. It needs no model, no network and no server.

    \b
    prefect-finetune inspect tickets.csv
    prefect-finetune inspect tickets.csv -p text_columns=body -p label_column=queue
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli.inspect import inspect_data

        inspect_data(file, parse_parameters(parameters), output)


@main.command()
@click.option("--target", "targets", multiple=True, help="Run only this target's worker, beside the local one.")
@click.option("--port", type=click.IntRange(1, 65535), help="The server's port on loopback. [default: 4200]")
def up(port: int | None, targets: tuple[str, ...]) -> None:
    """Start a Prefect server (or use PREFECT_API_URL), install the deployments and run the workers.

    Then, in another terminal: prefect deployment run finetune/glue --param gpus=2
    """
    with reporting(as_json=False) as output:
        from prefect_finetune.cli.up import serve

        serve(port, targets, output)


@main.group()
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
    """List the targets."""
    with reporting(as_json) as output:
        from prefect_finetune.cli.targets import list_all

        list_all(output)


@target.command("check")
@click.argument("name", required=False)
@json_option
def target_check(name: str | None, as_json: bool) -> None:
    """Find what would fail a run on a target, without renting anything. With no name: that of GPU runs."""
    with reporting(as_json) as output:
        from prefect_finetune.cli.targets import check

        check(name, output)


@target.command("rm")
@click.argument("name")
@json_option
def target_rm(name: str, as_json: bool) -> None:
    """Remove a target and its deployment. Its work pool, its runs and its machines stay."""
    with reporting(as_json) as output:
        from prefect_finetune.cli.targets import remove

        remove(name, output)
