"""`pull` and `tag`: commands on one artifact in the store."""

import json
import tempfile
from pathlib import Path

from prefect.settings import get_current_settings

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.cli.output import Output
from prefect_finetune.data.models import stored_model, writes_text
from prefect_finetune.errors import InputError, naming_full_disks
from prefect_finetune.launch import run_engine
from prefect_finetune.spec.jobs import MergeJob
from prefect_finetune.spec.parameters import Outcome
from prefect_finetune.spec.references import ADAPTER_CONFIG
from prefect_finetune.store import Artifact
from prefect_finetune.store.index import resolve, set_tag


def _locate(reference: str) -> tuple[FinetuneStore, Artifact]:
    """Look where runs write. Only the saved block needs a server, so that comes last if none is configured."""
    settings, block = get_current_settings(), FinetuneStore.from_setting()
    if not settings.api.url:
        store = block or FinetuneStore()
        try:
            return store, resolve(store.opened, reference)
        except InputError:
            if block or not (settings.home / "prefect.db").exists():
                raise
    if block is None or block.bucket:
        from prefect_finetune.cli.server import prefect_api

        with prefect_api():
            block = FinetuneStore.current()
    return block, resolve(block.opened, reference)


def _write(store: FinetuneStore, artifact: Artifact, partial: Path, folder: Path, merge: bool, trust: bool) -> str:
    """Write into `partial` what will be in `folder`, and say what it is."""
    model = stored_model(artifact, trust) if artifact.manifest.kind == "model" else None
    if merge and not model:
        raise InputError(f"--merge: {artifact.path} is not a model. Leave it out.")
    if merge and model and model.adapter:
        job = MergeJob(store=store.uri, model=model, chat=writes_text(model, store.opened, None), folder=str(partial))
        run_engine(job, lambda _: None, store.access.to_environment())
        return "merged model"
    store.opened.fetch(artifact, partial)
    if not (model and model.adapter and model.base):
        return artifact.manifest.kind
    if model.base.kind != "hub":  # peft could not find that base by its name
        store.opened.fetch(store.opened.load(str(model.base.artifact)), partial / "base")
        config = json.loads((partial / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": str(folder / "base")}
        (partial / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    return "adapter"


def pull_artifact(reference: str, folder: Path, output: Output, merge: bool = False, trust: bool = False) -> None:
    folder = folder.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use, and pull overwrites nothing. Give a new or empty folder.")
    store, artifact = _locate(reference)
    try:
        with naming_full_disks(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # Files take their names only once all have passed their checksums.
            with tempfile.TemporaryDirectory(dir=folder, prefix=".pulling-") as partial:
                form = _write(store, artifact, Path(partial), folder, merge, trust)
                for entry in list(Path(partial).iterdir()):
                    entry.rename(folder / entry.name)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give another folder.") from error
    output.line(f"Pulled {form} {artifact.id} to {folder}")
    found = {"kind": artifact.manifest.kind, "id": artifact.id, "uri": artifact.uri}
    output.result(found | {"path": str(folder), "adapter": form == "adapter"})


def tag_artifact(reference: str, name: str, output: Output) -> None:
    name = str(Outcome.parse({"tag": name}).tag)
    store, artifact = _locate(reference)
    before = set_tag(store.opened, name, artifact.path)
    output.line(
        f"{name} stands for {artifact.path}" + f", and no longer {before}" * (before not in (None, artifact.path))
    )
    output.result({"tag": name, "kind": artifact.manifest.kind, "id": artifact.id, "before": before})
