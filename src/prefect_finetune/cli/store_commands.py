"""The commands on the store. Each imports what it needs when it runs."""

from pathlib import Path

import click

from prefect_finetune.cli.output import json_option, reporting

commands = click.Group()


@commands.command()
@click.argument(
    "what", required=False, type=click.Choice(["models", "datasets", "evaluations", "predictions", "exports", "tags"])
)
@click.option("--limit", "-n", type=click.IntRange(1), default=20, show_default=True, help="Lines on a page.")
@click.option("--page", type=click.IntRange(1), default=1, help="The first is the newest.")
@json_option
def ls(what: str | None, limit: int, page: int, as_json: bool) -> None:
    """List the store's models and datasets, newest first.

    \b
    prefect-finetune ls
    prefect-finetune ls models --page 2
    prefect-finetune ls tags
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli import browse, tags

        if what == "tags":
            tags.list_all(output)
        else:
            browse.list_artifacts([what[:-1]] if what else ["model", "dataset"], limit, page, output)


@commands.command()
@click.argument("ref")
@json_option
def show(ref: str, as_json: bool) -> None:
    """Show where something came from, what it cost and scored, and the command that makes it again.

    REF is an id, the start of one, a tag or a flow run's name. A tag's moves are shown too.

    \b
    prefect-finetune show production
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli import browse

        browse.show(ref, output)


@commands.command()
@click.argument("a")
@click.argument("b")
@json_option
def compare(a: str, b: str, as_json: bool) -> None:
    """Show how two models differ in data, recipe and score.

    \b
    prefect-finetune compare production 3f9a
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli import browse

        browse.compare(a, b, output)


@commands.command()
@click.argument("words", nargs=-1, metavar="[REF] NAME")
@click.option("--undo", is_flag=True, help="Take back the tag's latest move. Repeat it to go further back.")
@click.option("--delete", is_flag=True, help="Let the tag stand for nothing. This too can be undone.")
@json_option
def tag(words: tuple[str, ...], undo: bool, delete: bool, as_json: bool) -> None:
    """Give a name to something in the store, for use as @NAME. A tag that exists is moved.

    \b
    prefect-finetune tag brave-otter v0.0.2
    prefect-finetune tag --undo production
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli import tags

        tags.change(words, undo, delete, output)


@commands.command()
@click.argument("run")
@click.option("--output", "-o", "file", type=click.Path(path_type=Path), help="A new file. [default: RUN.html]")
@json_option
def report(run: str, file: Path | None, as_json: bool) -> None:
    """Save a run's report, which is one HTML file. A model's id or tag means the run that made it.

    \b
    prefect-finetune report brave-otter
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli.transfer import save_report

        save_report(run, file, output)


@commands.command()
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@click.option("--unused-for", metavar="TIME", help="Also remove what no tag needs and nothing has used for so long.")
@click.option("--abandoned-for", metavar="TIME", default="1d", show_default=True, help="When an upload is given up.")
@json_option
def gc(dry_run: bool, unused_for: str | None, abandoned_for: str, as_json: bool) -> None:
    """Remove finished work's checkpoints, abandoned uploads and Prefect's results of over 30 days ago.

    What a tag or a live run needs always stays.

    \b
    prefect-finetune gc --dry-run
    prefect-finetune gc --unused-for 30d
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli.gc import clean

        clean(dry_run, unused_for, abandoned_for, output)


@commands.command()
@json_option
def verify(as_json: bool) -> None:
    """Check every stored file against its checksum, and every tag. Exits with 1 if anything is damaged.

    \b
    prefect-finetune verify
    """
    with reporting(as_json) as output:
        from prefect_finetune.cli.gc import verify_store

        verify_store(output)
