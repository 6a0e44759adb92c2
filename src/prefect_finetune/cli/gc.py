"""`gc` and `verify`."""

from prefect_finetune.cli.output import Output
from prefect_finetune.client.upkeep import find_damage, remove_garbage
from prefect_finetune.errors import DamagedArtifact
from prefect_finetune.formatting import counted, describe_bytes


def clean(dry_run: bool, unused_for: str | None, abandoned_for: str, output: Output) -> None:
    removed = (found := remove_garbage(dry_run, unused_for, abandoned_for))["removed"]
    output.table([{"path": row["path"], "size": describe_bytes(row["bytes"]), "why": row["reason"]} for row in removed])
    if removed:
        output.line(
            f"{'Would remove' if dry_run else 'Removed'} {describe_bytes(found['bytes'])} from {found['store']}"
        )
    else:
        output.line(f"There is nothing to remove from {found['store']}")
    output.result(found)


def verify_store(output: Output) -> None:
    found = output.partial = find_damage()
    output.line(f"Sound: {counted(found['sound'], 'artifact')}, {describe_bytes(found['bytes'])}, in {found['store']}")
    for problem in (problems := found["damaged"]):
        output.line(f"Damaged: {problem}")
    if problems:
        raise DamagedArtifact(f"The store has {counted(len(problems), 'fault')}. Each is listed with its remedy.")
    output.result(found)
