"""The `prefect-finetune` command. Each subcommand imports what it needs, so that `--help` is instant."""

import click

from prefect_finetune import __version__
from prefect_finetune.cli import model_commands, run_commands, store_commands, target_commands
from prefect_finetune.cli.aws import commands as aws_commands

_SECTIONS: dict[str, list[click.Command]] = {
    "Running": [*run_commands.commands.commands.values()],
    "Using a model": [*model_commands.commands.commands.values()],
    "The store": [*store_commands.commands.commands.values()],
    "Machines": [target_commands.target, aws_commands.aws],
}


class _InSections(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:<10}", each.get_short_help_str(120)) for each in commands])


@click.group(
    cls=_InSections,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def main() -> None:
    """Fine-tune Hugging Face models on your own machines, with Prefect.

    \b
    prefect-finetune run demo                        # a tiny model, in about a minute
    prefect-finetune run text -p data=tickets.csv    # your own rows
    prefect-finetune up                              # the Prefect UI, deployments and workers
    """
