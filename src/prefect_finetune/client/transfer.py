"""Taking things out of the store: to a folder, to the Hub, or as a report."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect_finetune.client.location import current_store, engine_environment
from prefect_finetune.data.models import stored_model
from prefect_finetune.data.push import push_folder
from prefect_finetune.data.scratch import filling, require_unused
from prefect_finetune.errors import InputError, naming_full_disks
from prefect_finetune.launch.engine import run_engine
from prefect_finetune.lineage.notes import read_notes
from prefect_finetune.report.card import CARD, model_card
from prefect_finetune.spec.jobs import Event, MergeJob
from prefect_finetune.spec.references import ADAPTER_CONFIG
from prefect_finetune.spec.results import Merged
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import latest_report, report_path, resolve

DTYPES = ("fp32", "bf16", "fp16")


@dataclass(frozen=True)
class Merging:
    """Whether and how a model is written as one that stands alone."""

    merge: bool = False
    dtype: str | None = None
    trust_remote_code: bool = False
    listen: Callable[[Event], None] = lambda _: None

    def __post_init__(self) -> None:
        if self.dtype and not (self.merge and self.dtype in DTYPES):
            raise InputError(
                f"dtype: it is one of {', '.join(DTYPES)}, for a merged model. Add --merge, or leave it out."
            )


def write(store: Store, artifact: Artifact, partial: Path, folder: Path, how: Merging) -> bool:
    """Write into `partial` what will be in `folder`. Returns whether that is an adapter."""
    if artifact.type != "model":
        if how.merge:
            raise InputError(f"--merge: {artifact.path} is not a model. Leave it out.")
        store.fetch(artifact, partial)
        return False

    model = stored_model(artifact, how.trust_remote_code)
    if how.merge and (model.adapter or how.dtype):
        job = MergeJob(store=store.uri, model=model, task=artifact.as_model.task, folder=str(partial), dtype=how.dtype)
        merged = Merged.model_validate(run_engine(job, how.listen, engine_environment(store)))
        card = model_card(store, artifact, merged=True, keeps_scores=not merged.rounded)
        (partial / CARD).write_text(card, encoding="utf-8")
        return False
    (partial / CARD).write_text(model_card(store, artifact, how.merge), encoding="utf-8")
    store.fetch(artifact, partial)
    if model.adapter and model.base and model.base.origin != "hub":  # peft could not find it by its name
        store.fetch(store.load(str(model.base.artifact)), partial / "base")
        config = json.loads((partial / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": str(folder / "base")}
        (partial / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    return model.adapter


def pull(reference: str, folder: Path, how: Merging) -> dict[str, Any]:
    folder = folder.expanduser().resolve()
    require_unused(folder)
    store = current_store()
    artifact = resolve(store, reference)
    with filling(folder) as partial:
        adapter = write(store, artifact, partial, folder, how)
    return {"kind": artifact.type, "id": artifact.id, "uri": artifact.uri, "path": str(folder), "adapter": adapter}


def _hub_token() -> str | None:
    from prefect.settings import get_current_settings

    if not get_current_settings().api.url:
        return None  # the Hub's client then takes HF_TOKEN, or the token of `hf auth login`
    from prefect_finetune.blocks.huggingface import hub_token

    return hub_token()


def push(reference: str, repo: str, public: bool, how: Merging) -> dict[str, Any]:
    store = current_store()
    artifact = resolve(store, reference, "model")
    model = stored_model(artifact, how.trust_remote_code)
    if model.adapter and not how.merge and model.base and model.base.origin != "hub":
        raise InputError(f"{artifact.id} is an adapter whose base is not on the Hub. Add --merge.")

    def fill(folder: Path) -> None:
        write(store, artifact, folder, folder, how)

    return {"id": artifact.id} | push_folder(repo, fill, f"Model {artifact.id}", public, _hub_token())


def save_report(run: str, file: Path | None) -> dict[str, Any]:
    store = current_store()
    page = store.backend.read(latest_report(store, run))
    if page is None:
        artifact = resolve(store, run)
        notes = read_notes(store, artifact.path)
        run = str(notes.run_of(artifact))
        run_id = notes.first_run.run_id if notes.first_run else None
        page = store.backend.read(report_path(run, run_id)) or store.backend.read(report_path(run))
        if page is None:
            raise InputError(f"The store has no report of the run {run}. Repeat the run, which is then a cache hit.")
    file = (file or Path(Path(report_path(run)).name)).expanduser().resolve()
    try:
        with naming_full_disks(file), file.open("xb") as opened:
            opened.write(page)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Give a new file with -o.") from error
    return {"run": run, "path": str(file)}
