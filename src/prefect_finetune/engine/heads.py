"""Networks whose head has an output for each label."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from prefect_finetune.engine.files import ModelFiles
from prefect_finetune.engine.networks import Loading, head_of
from prefect_finetune.engine.objective import Objective, R
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import ModelSource


class HeadedFiles(ModelFiles[R]):
    architecture: ClassVar[str]
    """How the class of a network with such a head ends."""

    @cached_property
    def head_labels(self) -> list[str] | None:
        """The names of the outputs, if the files have such a head. Training then changes those of the configuration."""
        if not any(name.endswith(self.architecture) for name in self.config.architectures or ()):
            return None
        return [str(self.config.id2label[index]) for index in range(self.config.num_labels)]

    def trained_head(self, network: Any) -> list[str]:
        return head_of(network)

    def require_trainable(self, recipe: Recipe) -> None:
        if self.is_quantized:
            raise self._refusal("is already quantised, and its head would be too. Use its original, with quantize=nf4.")

    def headed_network(self, names: list[str], keeps_head: bool, recipe: Recipe, loading: Loading) -> tuple[Any, Any]:
        """Return the network to train, with an output for each name, and its adapter.

        A new head is drawn on the CPU, so that it is the same on any devices, whatever their number.
        """
        has_other_head = bool(self.head_labels) and not keeps_head
        self.config.id2label = dict(enumerate(names))
        self.config.label2id = {name: output for output, name in enumerate(names)}
        self.set_dropout(recipe.dropout)
        torch.manual_seed(recipe.seed)
        network, missing = self._network(loading if loading.quantized else replace(loading, device=None))
        body = f"{network.base_model_prefix}."
        self._require([name for name in missing if keeps_head or (name.startswith(body) and "pooler" not in name)])
        adapter = self._new_adapter(network, recipe)
        if has_other_head:
            layer = output_layer(network, len(names))
            torch.nn.init.normal_(layer.weight, std=getattr(network.config, "initializer_range", 0.02))
            if layer.bias is not None:
                torch.nn.init.zeros_(layer.bias)
        return network, adapter


def output_layer(network: Any, outputs: int) -> Any:
    body = set(network.base_model.modules())
    layers = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear) and layer not in body]
    return next(layer for layer in reversed(layers) if layer.out_features == outputs)


class HeadedObjective(Objective[R]):
    def export(self, folder: Path, base: ModelSource) -> None:
        # With this, `truncation=True` in plain transformers cuts rows where training did.
        self.tokenizer.model_max_length = self.max_length
        super().export(folder, base)
        if self.adapter:  # peft keeps no names of labels, so a config.json goes beside it
            config = self.network.config
            config.architectures = [type(self.network).__name__]
            config.dtype = torch.float32
            vars(config).pop("quantization_config", None)
            config.save_pretrained(folder)
