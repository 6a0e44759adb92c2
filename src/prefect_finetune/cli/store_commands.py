"""The commands on the store. Each imports what it needs when it runs."""

from pathlib import Path

import click

from prefect_finetune.cli.output import Output, reported
from prefect_finetune.errors import DamagedArtifact, InputError
from prefect_finetune.formatting import counted, describe_bytes

commands = click.Group()


@commands.command()
@click.argument(
    "what", required=False, type=click.Choice(["models", "datasets", "evaluations", "predictions", "exports", "tags"])
)
@click.option("--limit", "-n", type=click.IntRange(1), default=20, show_default=True, help="Lines on a page.")
@click.option("--page", type=click.IntRange(1), default=1, help="The first is the newest.")
@reported
def ls(what: str | None, limit: int, page: int, output: Output) -> None:
    """List the store's models and datasets, newest first.

    \b
    prefect-finetune ls
    prefect-finetune ls models --page 2
    prefect-finetune ls tags
    """
    from prefect_finetune.cli import browse

    if what == "tags":
        browse.list_tags(output)
    else:
        browse.list_artifacts([what[:-1]] if what else ["model", "dataset"], limit, page, output)


@commands.command()
@click.argument("ref")
@reported
def show(ref: str, output: Output) -> None:
    """Show where something came from, what it cost and scored, and the command that makes it again.

    REF is an id, the start of one, a tag or a flow run's name. A tag's moves are shown too.

    \b
    prefect-finetune show production
    """
    from prefect_finetune.cli import browse

    browse.show(ref, output)


@commands.command()
@click.argument("a")
@click.argument("b")
@reported
def compare(a: str, b: str, output: Output) -> None:
    """Show how two models differ in data, recipe and score.

    \b
    prefect-finetune compare production 3f9a
    """
    from prefect_finetune.cli import browse

    browse.compare(a, b, output)


@commands.command()
@click.argument("words", nargs=-1, metavar="[REF] NAME")
@click.option("--undo", is_flag=True, help="Take back the tag's latest move. Repeat it to go further back.")
@click.option("--delete", is_flag=True, help="Let the tag stand for nothing. This too can be undone.")
@reported
def tag(words: tuple[str, ...], undo: bool, delete: bool, output: Output) -> None:
    """Give a name to something in the store, for use as @NAME. A tag that exists is moved.

    \b
    prefect-finetune tag brave-otter v0.0.2
    prefect-finetune tag --undo production
    """
    from prefect_finetune.client.upkeep import move_tag

    if len(words) + undo + delete != 2 or not words:
        raise InputError("Write it as `tag REF NAME`, `tag --undo NAME` or `tag --delete NAME`.")
    reference = words[0] if len(words) == 2 else None
    moved = move_tag(words[-1], reference, undo)
    now = f"{moved['kind']}s/{moved['id']}" if moved["id"] else None
    former = "" if moved["before"] in (None, now) else f", and no longer {moved['before']}"
    output.line(f"{moved['tag']} stands for {now or 'nothing'}{former}")
    output.result(moved)


@commands.command()
@click.argument("run")
@click.option("--output", "-o", "file", type=click.Path(path_type=Path), help="A new file. [default: RUN.html]")
@reported
def report(run: str, file: Path | None, output: Output) -> None:
    """Save a run's report, which is one HTML file. A model's id or tag means the run that made it.

    \b
    prefect-finetune report brave-otter
    """
    from prefect_finetune.client.transfer import save_report

    saved = save_report(run, file)
    output.line(f"Saved the report of {saved['run']} as {saved['path']}")
    output.result(saved)


@commands.command()
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@click.option("--unused-for", metavar="TIME", help="Also remove what no tag needs and nothing has used for so long.")
@click.option("--abandoned-for", metavar="TIME", default="1d", show_default=True, help="When an upload is given up.")
@reported
def gc(dry_run: bool, unused_for: str | None, abandoned_for: str, output: Output) -> None:
    """Remove finished work's checkpoints, abandoned uploads and Prefect's results of over 30 days ago.

    What a tag or a live run needs always stays.

    \b
    prefect-finetune gc --dry-run
    prefect-finetune gc --unused-for 30d
    """
    from prefect_finetune.client.upkeep import remove_garbage

    swept = remove_garbage(dry_run, unused_for, abandoned_for)
    removed = swept["removed"]
    output.table([{"path": row["path"], "size": describe_bytes(row["bytes"]), "why": row["reason"]} for row in removed])
    if removed:
        verb = "Would remove" if dry_run else "Removed"
        output.line(f"{verb} {describe_bytes(swept['bytes'])} from {swept['store']}")
    else:
        output.line(f"There is nothing to remove from {swept['store']}")
    output.result(swept)


@commands.command()
@reported
def verify(output: Output) -> None:
    """Check every stored file against its checksum, and every tag. Exits with 1 if anything is damaged.

    \b
    prefect-finetune verify
    """
    from prefect_finetune.client.upkeep import find_damage

    found = find_damage()
    output.partial = found
    output.line(f"Sound: {counted(found['sound'], 'artifact')}, {describe_bytes(found['bytes'])}, in {found['store']}")
    for problem in found["damaged"]:
        output.line(f"Damaged: {problem}")
    if found["damaged"]:
        faults = counted(len(found["damaged"]), "fault")
        raise DamagedArtifact(f"The store has {faults}. Each is listed with its remedy.")
    output.result(found)
