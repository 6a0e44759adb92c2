"""LoRA. peft changes a network in place, so everything else goes on calling the network itself."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from prefect_finetune.engine.networks import linear_layers, towers_of
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import ADAPTER_CONFIG, ModelSource

_WEIGHTS = "adapter_model.safetensors"
_READ_DIRECTLY = ("out_proj", "dt_proj")
"""A Mamba mixer hands these layers' weights to its kernels, so an adapter on them would never run."""


def _is_named(module: str, target: str) -> bool:
    return f".{module}".endswith(f".{target}")


def _adaptable_layers(network: Any) -> dict[str, tuple[int, int]]:
    def takes_adapter(name: str) -> bool:
        parent, _, own = name.rpartition(".")
        in_mixer = hasattr(network.get_submodule(parent), "A_log") and hasattr(network.get_submodule(parent), "D")
        is_router = type(network.get_submodule(name)).__name__.endswith("Router")  # it returns more than a product
        return not is_router and not (in_mixer and own in _READ_DIRECTLY)

    return {name: size for name, size in linear_layers(network).items() if takes_adapter(name)}


def targets_of(network: Any, asked: list[str] | None) -> list[str]:
    """peft would pass over a name that matches nothing, as long as another one does."""
    layers = _adaptable_layers(network)
    choices = sorted({name.rpartition(".")[2] for name in layers})
    if not asked or asked == ["all-linear"]:
        return choices
    for target in asked:
        if not any(_is_named(name, target) for name in layers):
            if any(_is_named(name, target) for name in linear_layers(network)):
                raise InputError(
                    f'lora_targets: "{target}" cannot take an adapter in this model. Choose from: {", ".join(choices)}.'
                )
            if any(_is_named(name, target) for name, _ in network.named_modules()):
                raise InputError(
                    f'lora_targets: "{target}" is not a linear layer of this model\'s body. '
                    f"Choose from: {', '.join(choices)}."
                )
            raise InputError(f'lora_targets: "{target}" matches no module of this model. {suggest(target, choices)}')
    return sorted(set(asked))


def adapted_sizes(network: Any, asked: list[str] | None) -> list[tuple[int, int]]:
    targets = targets_of(network, asked)
    return [size for name, size in _adaptable_layers(network).items() if any(_is_named(name, t) for t in targets)]


def _wrap(network: Any, config: Any) -> Any:
    from peft import get_peft_model

    from prefect_finetune.engine.fast.adapters import fuse_adapters

    with warnings.catch_warnings(action="ignore"):  # about settings that peft corrects itself
        adapter = get_peft_model(network, config)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    fuse_adapters(network)
    return adapter


def attach(network: Any, recipe: Recipe, task: str, head: list[str]) -> Any:
    """Freeze the network, apart from `head`, and give it a new adapter."""
    from peft import LoraConfig

    targets = targets_of(network, recipe.lora_targets)
    if not targets:
        raise InputError("lora_rank: this model's body has no linear layers for an adapter. Set lora_rank=0.")
    towers = "|".join(map(re.escape, towers_of(network)))
    config = LoraConfig(
        task_type=task,
        r=recipe.lora_rank,
        lora_alpha=int(recipe.alpha) if recipe.alpha.is_integer() else recipe.alpha,
        lora_dropout=recipe.lora_dropout or 0.0,
        target_modules=targets,
        exclude_modules=rf"({towers})\..*" if towers else None,
        modules_to_save=head or None,
    )
    torch.manual_seed(recipe.seed)  # the same start on every rank, whatever their number
    return _wrap(network, config)


def detach(network: Any, adapter: Any) -> dict[str, Any]:
    """Leave the plain network, with its trained head, and return the adapter's layers by their places in it."""
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, LoraLayer)}
    for head in network.modules():
        if isinstance(head, ModulesToSaveWrapper):
            head.original_module = head.modules_to_save[adapter.active_adapter]
    adapter.unload()
    return layers


def change_of(layer: Any) -> torch.Tensor:
    """What an adapter's layer adds to its weight: [outputs, inputs], in fp32."""
    (name,) = layer.active_adapters
    change: torch.Tensor = layer.lora_B[name].weight @ layer.lora_A[name].weight
    return change.mul_(layer.scaling[name])


def save(adapter: Any, folder: Path, base: ModelSource) -> None:
    adapter.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form
    config = json.loads((folder / ADAPTER_CONFIG).read_text())
    # These files make the model's id, so they hold no path and no order that is left to chance.
    on_hub = base.origin == "hub"
    config |= {"base_model_name_or_path": base.name if on_hub else None, "revision": base.version if on_hub else None}
    config |= {name: sorted(set(config[name])) for name in ("target_modules", "modules_to_save") if config[name]}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))


def load(network: Any, folder: Path) -> Any:
    from peft import LoraConfig, set_peft_model_state_dict

    config = LoraConfig.from_pretrained(str(folder))
    config.inference_mode = False
    adapter = _wrap(network, config)
    report = set_peft_model_state_dict(adapter, load_file(folder / _WEIGHTS))
    trained = {name for name, value in adapter.named_parameters() if value.requires_grad}
    if odd := [*report.unexpected_keys, *trained.intersection(report.missing_keys)]:
        raise InputError(f"model: its adapter does not fit its base model, at {odd[0]}. Train it again.")
    return adapter
