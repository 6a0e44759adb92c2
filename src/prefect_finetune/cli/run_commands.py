"""The commands that start flows, or show what one would do."""

from typing import Any

import click

from prefect_finetune.cli.output import Output, parameter_option, parse_parameters, reported, reporting, verbose_option

commands = click.Group()


def run_deployment(name: str, values: dict[str, Any], output: Output) -> None:
    from prefect_finetune.client.server import starting_api

    with starting_api() as api:
        from prefect_finetune.cli.run import run_flow  # the flows load while a temporary server starts

        run_flow(name, values, output, api)


@commands.command()
@click.argument("name")
@parameter_option
@reported
@verbose_option
def run(name: str, parameters: tuple[str, ...], output: Output) -> None:
    """Run a deployment's flow here and now, with no server to set up.

    NAME is auto, glue, text, instruct, preference, grpo, distill, tokens, seq2seq, embeddings, demo, dataset,
    evaluate, predict, review, label, export or sweep, or a parameter file. `prefect-finetune parameters NAME` lists
    what -p can set.

    \b
    prefect-finetune run demo
    prefect-finetune run auto -p data=tickets.csv
    prefect-finetune run glue -p task=rte -p gpus=2
    prefect-finetune run instruct -p data=chats.jsonl -p tag=helper
    prefect-finetune run predict -p model=@helper -p data=questions.csv -p output=answers.csv
    prefect-finetune run text -p data=tickets.csv -p promote=production
    prefect-finetune run sweep -p 'grid=lr=2e-5,5e-5' -p seeds=1,2,3
    prefect-finetune run dolly -p model=EleutherAI/pythia-2.8b
    prefect-finetune run evaluate/model -p model=@3f9a -p task=rte --json
    """
    run_deployment(name, parse_parameters(parameters), output)


@commands.command()
@click.argument("name")
@parameter_option
@reported
@verbose_option
def plan(name: str, parameters: tuple[str, ...], output: Output) -> None:
    """Show a run's checks, cache hits, machines and estimated cost. It trains nothing and rents nothing.

    \b
    prefect-finetune plan glue -p gpus=2 -p max_price=4
    """
    from prefect_finetune.client.server import starting_api

    with starting_api() as api:
        from prefect_finetune.cli.run import show_plan

        show_plan(name, parse_parameters(parameters), output, api)


@commands.command()
@click.argument("name")
@reported
def parameters(name: str, output: Output) -> None:
    """List a deployment's parameters, with their defaults.

    \b
    prefect-finetune parameters glue
    """
    from prefect_finetune.cli.parameters import list_parameters

    list_parameters(name, output)


@commands.command()
@click.argument("file")
@parameter_option
@reported
def inspect(file: str, parameters: tuple[str, ...], output: Output) -> None:
    """Show how data is read: a file, a folder, a URI or a query. It needs no model, and a file needs no server.

    \b
    prefect-finetune inspect tickets.csv
    prefect-finetune inspect tickets.csv -p text_columns=body -p label_column=queue
    """
    from prefect_finetune.cli.inspect import inspect_data

    inspect_data(file, parse_parameters(parameters), output)


@commands.command()
@click.option("--target", "targets", multiple=True, help="Run only this target's worker, beside the local one.")
@click.option("--port", type=click.IntRange(1, 65535), help="The server's port on loopback. [default: 4200]")
@verbose_option
def up(port: int | None, targets: tuple[str, ...], verbose: bool) -> None:
    """Start a Prefect server (or use PREFECT_API_URL), install the deployments and run the workers.

    \b
    prefect-finetune up
    prefect deployment run finetune/glue --param gpus=2    # in another terminal
    """
    with reporting(as_json=False, verbose=verbose) as output:
        from prefect_finetune.cli.up import serve

        serve(port, targets, output)
