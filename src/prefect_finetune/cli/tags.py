"""`tag` and `ls tags`."""

from prefect_finetune.cli.output import Output, describe_time
from prefect_finetune.client.upkeep import list_tags, move_tag
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import counted
from prefect_finetune.store.tags import Move


def change(words: tuple[str, ...], undo: bool, delete: bool, output: Output) -> None:
    if len(words) + undo + delete != 2 or not words:
        raise InputError("Write it as `tag REF NAME`, `tag --undo NAME` or `tag --delete NAME`.")
    found = move_tag(words[-1], words[0] if words[1:] else None, undo)
    now, before = found["id"] and "{kind}s/{id}".format(**found), found["before"]
    moved = "" if before in (None, now) else f", and no longer {before}"
    output.line(f"{found['tag']} stands for {now or 'nothing'}{moved}")
    output.result(found)


def move_row(move: Move) -> dict[str, str]:
    how = f"promoted: {move.verdict['reason']}" if move.verdict else "undo" if move.undo else "set"
    return {"moved": describe_time(move.at), "to": move.artifact or "nothing", "by run": move.by or "", "how": how}


def list_all(output: Output) -> None:
    rows = (found := list_tags())["tags"]
    output.table([row | {"moves": str(row["moves"]), "moved": describe_time(row["moved"])} for row in rows])
    output.line(f"{counted(len(rows), 'tag')} in {found['store']}")
    for problem in found["damaged"]:
        output.aside(f"Warning: {problem}")
    output.result(found)
