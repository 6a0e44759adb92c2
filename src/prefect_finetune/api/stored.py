"""What the commands on the store do. These need no flow, and each returns what its command prints with `--json`."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

from prefect_finetune.client import registry, transfer, upkeep
from prefect_finetune.client.inspection import summarise
from prefect_finetune.client.loaded import LoadedModel, loaded
from prefect_finetune.client.location import current_store
from prefect_finetune.lineage import comparison
from prefect_finetune.lineage.details import describe_reference
from prefect_finetune.lineage.listing import list_page
from prefect_finetune.spec.parameters import Predicting
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import Reference
from prefect_finetune.store.index import resolve

Ref = str | Reference
"""An id, the start of one, a tag, a flow run's name, or what a step has returned."""
Dtype = Literal["fp32", "bf16", "fp16"]


def _name(ref: Ref) -> str:
    return ref if isinstance(ref, str) else ref.id


def inspect(data: str | DataSource) -> dict[str, Any]:
    """Say how a file, a folder, a URI or a query is read."""
    source = DataSource.parse({"data": data}) if isinstance(data, str) else data
    return summarise(source).as_json()


def ls(
    what: Literal["models", "datasets", "evaluations", "predictions", "exports", "tags"] = "models",
    limit: int = 20,
    page: int = 1,
) -> dict[str, Any]:
    """List one page of what the store holds, newest first."""
    return upkeep.list_tags() if what == "tags" else list_page(current_store(), [what[:-1]], limit, page).as_json()


def show(ref: Ref) -> dict[str, Any]:
    """Say where something came from, what it cost and what it scored."""
    return describe_reference(current_store(), _name(ref)).as_json()


def compare(a: Ref, b: Ref) -> dict[str, Any]:
    """Say how two models differ in data, recipe and score."""
    return comparison.compare(current_store(), _name(a), _name(b)).as_json()


def tag(ref: Ref, name: str) -> dict[str, Any]:
    """Give a name to something in the store. A tag that exists is moved, with no test."""
    return upkeep.move_tag(name, _name(ref))


def undo_tag(name: str) -> dict[str, Any]:
    """Take back a tag's latest move."""
    return upkeep.move_tag(name, None, undo=True)


def delete_tag(name: str) -> dict[str, Any]:
    """Let a tag stand for nothing. This too can be undone."""
    return upkeep.move_tag(name, None)


def try_model(
    ref: Ref,
    settings: Predicting | None = None,
    *,
    base: bool = False,
    system: str | None = None,
    gpus: int | None = None,
    trust_remote_code: bool = False,
) -> AbstractContextManager[LoadedModel]:
    """Keep a model, or its `base`, loaded within a `with` block. Call it with a text to get an output row."""
    store = current_store()
    model = resolve(store, _name(ref), "model")
    settings = settings or Predicting()
    return loaded(store, model, settings, as_base=base, system=system, gpus=gpus, trust_remote_code=trust_remote_code)


def serve(
    ref: Ref,
    settings: Predicting | None = None,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    token: str | None = None,
    log: str | Path | None = None,
    gpus: int | None = None,
    trust_remote_code: bool = False,
) -> AbstractContextManager[str]:
    """Answer over HTTP within a `with` block, which gives the server's URL. A tag is followed as it moves."""
    from prefect_finetune.serve.server import serving  # FastAPI is slow to load

    return serving(
        _name(ref),
        settings or Predicting(),
        host=host,
        port=port,
        token=token,
        log=Path(log) if log else None,
        gpus=gpus,
        trust_remote_code=trust_remote_code,
    )


def pull(
    ref: Ref, folder: str | Path, *, merge: bool = False, dtype: Dtype | None = None, trust_remote_code: bool = False
) -> dict[str, Any]:
    """Copy something into a new or empty folder. With `merge`, an adapter and its base become one model."""
    return transfer.pull(_name(ref), Path(folder), transfer.Merging(merge, dtype, trust_remote_code))


def push(
    ref: Ref,
    repo: str,
    *,
    public: bool = False,
    merge: bool = False,
    dtype: Dtype | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Send a model and its card to a repository on the Hugging Face Hub, which is private unless `public` is set."""
    return transfer.push(_name(ref), repo, public, transfer.Merging(merge, dtype, trust_remote_code))


def register(
    ref: Ref,
    name: str | None = None,
    *,
    alias: str | None = None,
    mlflow_uri: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Put a model into MLflow's registry, with its signature, its scores and an alias."""
    return registry.register(_name(ref), name, alias, mlflow_uri, trust_remote_code)


def save_report(ref: Ref, file: str | Path | None = None) -> dict[str, Any]:
    """Save the HTML report of a run, or of the run that made something."""
    return transfer.save_report(_name(ref), Path(file) if file else None)


def gc(*, dry_run: bool = False, unused_for: str | None = None, abandoned_for: str = "1d") -> dict[str, Any]:
    """Remove finished work's checkpoints and abandoned uploads, and with `unused_for` what no tag needs."""
    return upkeep.remove_garbage(dry_run, unused_for, abandoned_for)


def verify() -> dict[str, Any]:
    """Check every stored file against its checksum. The result's `damaged` lists the faults."""
    return upkeep.find_damage()
