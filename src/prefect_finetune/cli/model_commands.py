"""The commands that put a stored model to use. Each imports what it needs when it runs."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from prefect_finetune.cli.output import Output, parameter_option, parse_parameters, reported, reporting, verbose_option
from prefect_finetune.cli.run_commands import run_deployment

commands = click.Group()
_merge_option = click.option("--merge", is_flag=True, help="Merge an adapter into its base, giving a standalone model.")
_dtype_option = click.option(
    "--dtype", type=click.Choice(["fp32", "bf16", "fp16"]), help="The merged weights' type. [default: the base's]"
)
_trust_option = click.option("--trust-remote-code", is_flag=True, help="Run code that ships with the base model.")


@commands.command("try")
@click.argument("ref")
@click.argument("text", nargs=-1)
@click.option("--against", metavar="REF", help="Also ask this stored model. The word base asks the base model.")
@click.option("--system", metavar="TEXT", help="A language model's system prompt.")
@click.option("--gpus", type=click.IntRange(0, 1), help="0 runs it on the CPU. [default: 1 if there is a GPU]")
@parameter_option
@_trust_option
@reported
@verbose_option
def try_(
    ref: str,
    text: tuple[str, ...],
    against: str | None,
    parameters: tuple[str, ...],
    output: Output,
    **options: Any,
) -> None:
    """Ask a stored model about a text, or about each line that you type.

    -p takes the parameters of predict/batch that shape an answer, such as temperature and max_new_tokens.

    \b
    prefect-finetune try production "My parcel has not arrived"
    prefect-finetune try helper --against base
    """
    from prefect_finetune.cli.trying import try_models

    try_models(ref, list(text), against, parse_parameters(parameters), output, **options)


@commands.command()
@click.argument("ref")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but a loopback address needs a token.")
@click.option("--log", type=click.Path(path_type=Path), metavar="FILE", help="Add each row to this .jsonl file.")
@click.option("--gpus", type=click.IntRange(0, 1), help="0 runs it on the CPU. [default: 1 if there is a GPU]")
@parameter_option
@_trust_option
@verbose_option
def serve(ref: str, parameters: tuple[str, ...], verbose: bool, **options: Any) -> None:
    """Answer over HTTP with a stored model. If REF is a tag, follow it as it moves.

    It has POST /predict and GET /health, and for a chat model OpenAI's /v1/chat/completions. To ask clients for a
    bearer token, set PREFECT_INTEGRATIONS_FINETUNE_SERVE_TOKEN.

    \b
    prefect-finetune serve production --log served.jsonl
    curl localhost:8000/predict -d '{"rows": [{"text": "My parcel has not arrived"}]}'
    """
    with reporting(as_json=False, verbose=verbose) as output, suppress(KeyboardInterrupt):
        from prefect_finetune.serve.server import serving
        from prefect_finetune.spec.parameters import Predicting

        predicting = Predicting.parse(parse_parameters(parameters))
        with serving(ref, predicting, **options, listen=output.relay, tell=output.line) as url:
            output.line(f"Serving {ref} at {url}. Ctrl-C stops it.")
            threading.Event().wait()


@commands.command()
@click.argument("ref")
@click.option("--format", metavar="onnx|gguf", help="[default: gguf for a language model, and onnx for an encoder]")
@click.option("--output", "-o", "folder", metavar="FOLDER", help="A new or empty folder that gets a copy of the files.")
@click.option("--quantize", metavar="TYPE", help="int8 for onnx; q8_0, q6_k, q5_k_m, q4_k_m or q4_0 for gguf.")
@click.option("--max-loss", type=float, help="The most score that it may lose. [default: 0.02, or 0.05 for gguf]")
@parameter_option
@reported
@verbose_option
def export(ref: str, folder: str | None, parameters: tuple[str, ...], output: Output, **options: Any) -> None:
    """Convert a stored model to ONNX or GGUF, and score the result in its own runtime.

    \b
    prefect-finetune export production --format onnx --quantize int8 -o onnx
    prefect-finetune export helper --format gguf -o gguf
    """
    options["output"] = folder
    given = {name: value for name, value in options.items() if value is not None}
    run_deployment("export/model", parse_parameters(parameters) | given | {"model": ref}, output)


@commands.command()
@click.argument("ref")
@click.option("--output", "-o", "folder", required=True, type=click.Path(path_type=Path), help="A new or empty folder.")
@_merge_option
@_dtype_option
@_trust_option
@reported
@verbose_option
def pull(ref: str, folder: Path, output: Output, **merging: Any) -> None:
    """Copy a model, an export, a dataset or predictions out of the store, checking every file.

    Plain transformers loads a pulled model, and peft a pulled adapter.

    \b
    prefect-finetune pull production -o model
    """
    from prefect_finetune.client import transfer

    pulled = transfer.pull(ref, folder, transfer.Merging(**merging, listen=output.relay))
    form = "adapter" if pulled["adapter"] else pulled["kind"]
    output.line(f"Pulled {'merged model' if merging['merge'] else form} {pulled['id']} to {pulled['path']}")
    output.result(pulled)


@commands.command()
@click.argument("ref")
@click.argument("repo")
@click.option("--public", is_flag=True, help="Create a public repository, or push to one.")
@_merge_option
@_dtype_option
@_trust_option
@reported
@verbose_option
def push(ref: str, repo: str, public: bool, output: Output, **merging: Any) -> None:
    """Send a model and its card to a private repository on the Hugging Face Hub.

    \b
    prefect-finetune push production my-team/ticket-router
    """
    from prefect_finetune.client import transfer

    pushed = transfer.push(ref, repo, public, transfer.Merging(**merging, listen=output.relay))
    output.line(f"Pushed {pushed['id']} to {pushed['url']} ({'private' if pushed['private'] else 'public'})")
    output.result(pushed)


@commands.command()
@click.argument("ref")
@click.option("--name", help="The registered model's name. [default: the base model and the task]")
@click.option("--alias", help="The alias to move to this version. [default: REF if it is a tag, or else candidate]")
@click.option("--mlflow-uri", metavar="URI", help="MLflow's tracking URI. [default: MLFLOW_TRACKING_URI]")
@_trust_option
@reported
@verbose_option
def register(ref: str, output: Output, **options: Any) -> None:
    """Put a model into MLflow's registry, with its signature, its scores and an alias.

    \b
    prefect-finetune register production --name ticket-router
    """
    from prefect_finetune.client import registry

    entry = registry.register(ref, **options, listen=output.relay)
    known = "is already" if entry["existed"] else "is now"
    output.line(f"Model {entry['id']} {known} version {entry['version']} of {entry['name']}. Load it as {entry['uri']}")
    output.result(entry)
