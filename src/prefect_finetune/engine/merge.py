"""The merge job: an adapter and its base become one model, a tensor at a time.

The base stays mapped from its files, in the type that they have, so RAM holds little more than one output file.
"""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from prefect_finetune.engine import lora, quantization
from prefect_finetune.engine.fetching import fetch_model
from prefect_finetune.engine.files import ModelFiles
from prefect_finetune.engine.inputs import open_model
from prefect_finetune.engine.networks import Loading, layers_of, untie, weight_names
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy.replicated import DTYPES
from prefect_finetune.spec.jobs import MergeJob
from prefect_finetune.spec.results import Merged
from prefect_finetune.store import open_store

_FILE_BYTES = 2**30


class _Merger:
    def __init__(self, files: ModelFiles[Any]) -> None:
        self.network, adapter = files.stored_network(Loading(dtype=files.base_dtype()))
        self._adapted = lora.detach(self.network, adapter) if adapter else {}
        self._skeleton = files.skeleton
        # An adapter that was trained on 4-bit weights belongs to those, so they are rounded in the same way first.
        is_rounded = files.source.quantize != "none" and not files.is_quantized
        self._rounded = quantization.layers_in(files.empty_network()) if is_rounded else set()

    def tensor(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """The sum is taken in fp32, where small changes are not rounded away."""
        place, _, part = name.rpartition(".")
        layer = self.network.get_submodule(place)
        value: torch.Tensor = getattr(layer, part)
        if part == "weight":
            value = self._weight(place, layer)
        return value.to(dtype if value.is_floating_point() else value.dtype).contiguous()

    def _weight(self, place: str, layer: Any) -> torch.Tensor:
        """GPT-2's layers hold [inputs, outputs], and all others, quantised ones too, [outputs, inputs]."""
        is_stored_turned = isinstance(self._skeleton.get_submodule(place), Conv1D)
        weight = quantization.plain_weight(layer)
        weight = weight.T if isinstance(layer, Conv1D) else weight
        if place in self._rounded:
            weight = quantization.rounded(weight)
        if place in self._adapted:
            weight = lora.change_of(self._adapted[place]).add_(weight)
        return weight.T if is_stored_turned else weight


def _names_by_file(network: Any) -> Iterator[list[str]]:
    """A tied weight is stored once. A layer stays in one file, since transformers may store its tensors joined."""
    stored = network.state_dict()
    names = [name for name, _ in (*network.named_parameters(), *network.named_buffers()) if name in stored]
    layers = set(layers_of(network))
    places = [f"{place}." for place, module in network.named_modules() if module in layers]
    held = list[str]()
    size = 0
    for _, group in groupby(sorted(names), lambda name: next(filter(name.startswith, places), name)):
        together = list(group)
        added = sum(stored[name].nbytes for name in together)
        if held and size + added > _FILE_BYTES:
            yield held
            held = []
            size = 0
        held += together
        size += added
    yield held


@torch.no_grad()
def write_merged(files: ModelFiles[Any], folder: Path, dtype: torch.dtype) -> None:
    """Write the model's configuration and weights as save_pretrained would."""
    merger = _Merger(files)
    plain = files.empty_network(dtype)
    untie(plain, weight_names(merger.network))
    plain.save_pretrained(folder, state_dict={})
    (folder / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
    parts = list(_names_by_file(plain))
    places: dict[str, str] = {}
    size = 0
    for number, names in enumerate(parts, start=1):
        file = SAFE_WEIGHTS_NAME if len(parts) == 1 else f"model-{number:05d}-of-{len(parts):05d}.safetensors"
        tensors = revert_weight_conversion(plain, {name: merger.tensor(name, dtype) for name in names})
        save_file({name: each.contiguous() for name, each in tensors.items()}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
        size += sum(each.nbytes for each in tensors.values())
        del tensors  # before the next file's are made
    if len(parts) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))


def run(job: MergeJob, session: Session) -> Merged:
    fetch_model(job.model, open_store(job.store), session)
    files = open_model(job.model, job.task, session)
    dtype = DTYPES[job.dtype] if job.dtype else files.base_dtype()
    write_merged(files, Path(job.folder), dtype)
    files.save_beside_weights(Path(job.folder))
    return Merged(rounded=dtype != torch.float32)
