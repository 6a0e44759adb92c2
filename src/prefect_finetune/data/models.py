"""Base models: from the Hub, a folder or the store."""

import shutil
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from prefect_finetune.data.hub import Repo, local_path, refuse_revision
from prefect_finetune.errors import InputError
from prefect_finetune.keys import digest, file_digest
from prefect_finetune.spec.parameters import ModelChoice
from prefect_finetune.spec.references import ADAPTER_CONFIG, ModelSource, is_weights
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import MANIFEST, FileEntry, entries_of
from prefect_finetune.store.index import resolve, suggesting_at

_DESCRIPTION = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes"]
_MODULE_SETTINGS = "[0-9]_*/config.json"
"""Of a sentence-transformers model's pooling."""
# In order of preference. The engine reads the second with torch's restricted unpickler.
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]


class _Bar(tqdm):
    """Shows only for a download that takes a while, and leaves no lines behind."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2, "leave": False})  # type: ignore[no-untyped-call]

    def display(self, *arguments: Any, **options: Any) -> bool:
        # `delay` alone does not hold back a change of description.
        return self.format_dict["elapsed"] >= self.delay and bool(super().display(*arguments, **options))


def pin_model(choice: ModelChoice, store: Store, base_folder: Path, token: str | None) -> ModelSource:
    name = choice.model
    trust = choice.trust_remote_code
    if name.startswith("@"):
        refuse_revision("revision", choice.revision, name)
        return stored_model(resolve(store, name, "model"), trust)
    if folder := local_path("model", name, base_folder):
        if not folder.is_dir():
            raise InputError(f"model: {folder} is a file. Give the folder that holds it.")
        refuse_revision("revision", choice.revision, name)
        files = _require_complete(name, model_files(folder, trust), weights=True)
        version = digest({file_name: file_digest(file) for file_name, file in files.items()})
        return ModelSource(origin="folder", name=name, version=version, folder=str(folder), trust_remote_code=trust)
    with suggesting_at(store, "model", name, "model"):
        commit = Repo("model", name, token).pin(choice.revision)
    return ModelSource(origin="hub", name=name, version=commit, trust_remote_code=trust)


def stored_model(artifact: Artifact, trust_remote_code: bool) -> ModelSource:
    model = artifact.as_model
    return ModelSource(
        origin="stored",
        name=f"@{artifact.id}",
        version=artifact.id,
        artifact=artifact.path,
        max_length=model.training.max_length,
        trust_remote_code=trust_remote_code,
        base=model.base.model_copy(update={"trust_remote_code": trust_remote_code}) if model.base else None,
        adapter=model.is_adapter,
        quantize=model.recipe.get("quantize", "none"),
    )


def _patterns(code: bool) -> list[str]:
    return [*_DESCRIPTION, "*.py"] if code else _DESCRIPTION


def model_files(folder: Path, code: bool) -> dict[str, Path]:
    """The files that make up the model in a folder: one form of the weights, and what describes them."""
    present = {file.name: file for file in sorted(folder.iterdir()) if file.is_file() and file.name != MANIFEST}
    weights = [pattern for pattern in _WEIGHTS if any(fnmatch(name, pattern) for name in present)]
    patterns = _patterns(code) + weights[:1]
    modules = {file.relative_to(folder).as_posix(): file for file in sorted(folder.glob(_MODULE_SETTINGS))}
    return {name: file for name, file in present.items() if any(fnmatch(name, p) for p in patterns)} | modules


def _require_complete(name: str, files: dict[str, Path], weights: bool) -> dict[str, Path]:
    remedy = "Choose a model that transformers wrote with save_pretrained."
    if ADAPTER_CONFIG in files and not any(map(is_weights, files)):
        raise InputError(f'model: "{name}" is an adapter. Give a stored one as @ID, or merge it into its base first.')
    if "config.json" not in files:
        raise InputError(f'model: "{name}" has no config.json. {remedy}')
    if weights and not any(map(is_weights, files)):
        raise InputError(f'model: "{name}" has no model.safetensors or pytorch_model.bin. {remedy}')
    return files


def on_this_machine(model: ModelSource, token: str | None, weights: bool = True) -> ModelSource:
    """The same model with files that the engine can reach: a Hub model is downloaded to the usual cache."""
    if model.folder or model.artifact:
        return model
    for pattern in _WEIGHTS if weights else ["config.json"]:
        with Repo("model", model.name, token).explained():
            folder = snapshot_download(
                model.name,
                revision=model.version,
                token=token,
                allow_patterns=[*_patterns(model.trust_remote_code), pattern],
                ignore_patterns=["[!0-9]*/*", "?[!_]*/*"],
                tqdm_class=_Bar,
            )
        files = model_files(Path(folder), model.trust_remote_code)
        if any(map(is_weights, files)):
            break
    _require_complete(model.name, files, weights)
    return model.model_copy(update={"folder": folder})


def _too_large_to_cache(model: ModelSource, token: str | None) -> dict[str, FileEntry]:
    """Return a Hub model's weights if they would take over half of the room that is left for the Hub's cache."""
    if model.folder or constants.is_offline_mode():
        return {}
    with Repo("model", model.name, token).explained():
        listed = HfApi(token=token).model_info(model.name, revision=model.version, files_metadata=True).siblings or []
    stored = {each.rfilename: each.lfs for each in listed if each.lfs}
    names = next(filter(None, ([name for name in stored if fnmatch(name, pattern)] for pattern in _WEIGHTS)), [])
    weights = {name: FileEntry(size=stored[name].size, sha256=stored[name].sha256) for name in names if "/" not in name}
    room = shutil.disk_usage(constants.HF_HUB_CACHE).free
    return weights if sum(each.size for each in weights.values()) > room / 2 else {}


def files_to_stage(model: ModelSource, token: str | None) -> tuple[dict[str, FileEntry], Iterator[tuple[str, Path]]]:
    """Return a model's checksums and files. Large weights are on this machine one file at a time."""
    described = Path(str(on_this_machine(model, token, weights=False).folder))
    large = _too_large_to_cache(model, token)
    folder = described if large else Path(str(on_this_machine(model, token).folder))
    found = model_files(folder, model.trust_remote_code)
    at_hand = {name: file for name, file in found.items() if not (large and is_weights(name))}

    def files() -> Iterator[tuple[str, Path]]:
        yield from at_hand.items()
        for name in large:
            with tempfile.TemporaryDirectory() as scratch, Repo("model", model.name, token).explained():
                file = hf_hub_download(model.name, name, revision=model.version, token=token, local_dir=scratch)
                yield name, Path(file)

    return entries_of(at_hand) | large, files()
