"""`pull`, `push`, `register` and `report`."""

from pathlib import Path
from typing import Any

from prefect_finetune.cli.output import Output
from prefect_finetune.client import transfer


def pull_artifact(reference: str, folder: Path, output: Output, **merging: Any) -> None:
    found = transfer.pull(reference, folder, how := transfer.Merging(**merging, listen=output.relay))
    form = "adapter" if found["adapter"] else "merged model" if how.merge else found["kind"]
    output.line(f"Pulled {form} {found['id']} to {found['path']}")
    output.result(found)


def push_model(reference: str, repo: str, output: Output, public: bool, **merging: Any) -> None:
    found = transfer.push(reference, repo, public, transfer.Merging(**merging, listen=output.relay))
    output.line(f"Pushed {found['id']} to {found['url']} ({'private' if found['private'] else 'public'})")
    output.result(found)


def register_model(reference: str, output: Output, **options: Any) -> None:
    from prefect_finetune.client.registry import register

    found = register(reference, **options, listen=output.relay)
    known = "is already" if found["existed"] else "is now"
    output.line(f"Model {found['id']} {known} version {found['version']} of {found['name']}. Load it as {found['uri']}")
    output.result(found)


def save_report(run: str, file: Path | None, output: Output) -> None:
    found = transfer.save_report(run, file)
    output.line(f"Saved the report of {found['run']} as {found['path']}")
    output.result(found)
