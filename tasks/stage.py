"""The stage and merge tasks, which put a base model in the store."""

import tempfile
from pathlib import Path

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.models import files_to_stage, on_this_machine
from prefect_finetune.keys import merge_key, stage_key
from prefect_finetune.nodes.local import Nodes
from prefect_finetune.sources import kind_of_model
from prefect_finetune.spec.jobs import Execution, Key, MergeJob
from prefect_finetune.spec.manifests import BaseDetails
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.spec.results import Merged
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import find_cached, point
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.cache import cache_entry


def from_store(model: ModelSource, staged: Artifact) -> ModelSource:
    return model.model_copy(update={"artifact": staged.path, "folder": None})


def staged_key(model: ModelSource, store: Store) -> Key:
    """Older copies of a sentence-transformers model lack its pooling, so a whole one gets a key of its own."""
    staged = find_cached(store, stage_key(model), Execution()).artifact
    files = staged.manifest.files if staged else {}
    return stage_key(model, modules="modules.json" in files and not any("/" in name for name in files))


@step("stage")
def stage(model: ModelSource, store: FinetuneStore) -> ModelSource:
    """Copy a base model to the store, so that the GPU machine needs neither the Hub nor a token."""
    if model.artifact:
        return model

    key = staged_key(model, store.opened)
    with cache_entry(store.opened, key, lambda _: f"{model.name} is already in the store.") as entry:
        staged = entry.artifact
        if staged is None:
            details = BaseDetails(name=model.name, version=model.version)
            staged = store.opened.publish_known("base", *files_to_stage(model, hub_token()), details)
            point(store.opened, key, staged)
    return from_store(model, staged)


def within_reach(model: ModelSource, nodes: Nodes) -> ModelSource:
    """Return the model with files that these nodes can read."""
    if model.artifact:
        return model
    return stage(model, nodes.store) if nodes.is_remote else on_this_machine(model, hub_token())


@step("merge")
def merge(model: ModelSource, store: FinetuneStore) -> ModelSource:
    """Make a stored adapter and its base into one model, which further training can start from."""
    key = merge_key(model)
    with cache_entry(store.opened, key, lambda _: "it was merged before.") as entry:
        merged = entry.artifact
        if merged is None:
            with tempfile.TemporaryDirectory() as folder:
                task = kind_of_model(model, store.opened, None).task
                Nodes(store).launch("merge", MergeJob(store=store.uri, model=model, task=task, folder=folder), Merged)
                details = BaseDetails(name=model.name, version=model.version)
                merged = store.opened.publish("base", files_in(Path(folder)), details)
            point(store.opened, key, merged)
    return from_store(model, merged).model_copy(update={"base": None, "adapter": False, "quantize": "none"})
