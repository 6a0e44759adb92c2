"""The options of `aws up`, `aws status` and `aws down`."""

from pathlib import Path
from typing import Any

import click

from prefect_finetune.cli.output import Output, reported

name_option = click.option("--name", default="aws", show_default=True, help="The target; the stack is finetune-NAME.")
region_option = click.option("--region", help="[default: the stack's region, or that of your AWS profile]")


@click.group()
def aws() -> None:
    """Set up, watch and remove GPU machines in your AWS account."""


@aws.command()
@name_option
@region_option
@click.option(
    "--limit",
    "limits",
    multiple=True,
    metavar="TYPE=COUNT",
    help="The most machines of an instance type; 0 removes it. Others stay as they are. "
    "A new stack with no limit gets g5.xlarge=1 and g5.12xlarge=1.",
)
@click.option("--service/--no-service", default=None, help="Run the workers on Fargate, so schedules need no laptop.")
@click.option("--image", help="Use this image instead of building one.")
@click.option("--build/--no-build", default=True, help="Build and push the image if the repository lacks it.")
@click.option("--source", type=click.Path(path_type=Path), help="Build this checkout. [default: the installed one]")
@click.option("--api-url", help="The service reaches the Prefect API here. [default: PREFECT_API_URL]")
@click.option("--disk-gib", type=click.IntRange(50, 16384), help="Each machine's disk. [default: 200]")
@click.option("--idle-minutes", type=click.IntRange(1, 15), help="How long an idle machine is kept. [default: 5]")
@click.option("--force", is_flag=True, help="Restart the service even though that ends its runs.")
@click.option("--dry-run", is_flag=True, help="Print the CloudFormation template and change nothing.")
@reported
def up(dry_run: bool, output: Output, **values: Any) -> None:
    """Create or change the stack, push the image, and make it the target of GPU runs. Safe to repeat.

    \b
    prefect-finetune aws up --region us-east-1 --limit g5.12xlarge=2
    prefect-finetune aws up --dry-run
    """
    from prefect_finetune.cli.aws import up as aws_up
    from prefect_finetune.cli.aws.options import Options

    (aws_up.dry_run if dry_run else aws_up.up)(Options(**values), output)


@aws.command()
@name_option
@region_option
@reported
def status(name: str, region: str | None, output: Output) -> None:
    """Show the machines that are being paid for, and their jobs.

    \b
    prefect-finetune aws status
    """
    from prefect_finetune.cli.aws.status import status

    status(name, region, output)


@aws.command()
@name_option
@region_option
@click.option("--force", is_flag=True, help="Checkpoint and stop running jobs instead of refusing.")
@reported
def down(name: str, region: str | None, force: bool, output: Output) -> None:
    """Delete the stack, its machines and its target. The bucket is kept.

    \b
    prefect-finetune aws down
    """
    from prefect_finetune.cli.aws.status import down

    down(name, region, force, output)
