"""Linear models on a frozen network: a baseline, and a start for the head that needs few labels."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from prefect_finetune.engine.batches import Indices, split_batch
from prefect_finetune.engine.heads import output_layer
from prefect_finetune.engine.networks import head_of, reads_padding
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.kinds.classify.engine.rows import Rows, has_label
from prefect_finetune.kinds.classify.probe import Probe
from prefect_finetune.spec.folds import folds_of
from prefect_finetune.spec.references import DatasetInfo

Read = Callable[[dict[str, torch.Tensor]], torch.Tensor]
"""From a network's padded inputs to a vector for each row."""

_MOST_ROWS = 10_000
_MOST_ROWS_TIMES_CLASSES = 500_000
_BASELINE_C = 30
"""As in scikit-learn, for vectors of length 1. From 10 to 100 it makes little difference."""
_HEAD_C = 5
"""A head that is less sure leaves the network more to learn."""
_LIKE_BERT = ("bert", "roberta", "xlm-roberta", "camembert", "electra")
_GAIN = 10
"""Of the averaging layer's values, and of its output. The first token's own state is then a hundredth of the sum."""
_WITHIN_TANH = 0.3


def is_affordable(info: DatasetInfo) -> bool:
    return info.rows <= _MOST_ROWS and info.rows * len(info.labels or ()) <= _MOST_ROWS_TIMES_CLASSES


@torch.no_grad()
def _vectors(read: Read, network: Any, rows: Rows, some: Indices, strategy: Strategy) -> torch.Tensor:
    """[rows, width]. It runs on this rank alone."""
    network.eval()
    budget = strategy.layout.micro_batch_tokens // 4
    (batches,) = split_batch(some, rows.lengths, 1, budget, one_length=reads_padding(network))
    with strategy.autocast():
        vectors = torch.cat([read(rows.inputs(batch, network.device)).float() for batch in batches])
    return vectors[np.concatenate(batches).argsort()]


def _fit(vectors: torch.Tensor, labels: torch.Tensor, classes: int, c: float) -> torch.nn.Linear:
    """Logistic regression, as scikit-learn's with this `c`."""
    centre = vectors.mean(dim=0)
    centred = vectors - centre
    layer: torch.nn.Linear = torch.nn.utils.skip_init(torch.nn.Linear, len(centre), classes, device=vectors.device)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        penalty = layer.weight.square().sum() / (2 * c * len(labels))
        total = functional.cross_entropy(layer(centred), labels) + penalty
        total.backward()
        return total

    optimizer.step(loss)
    layer.requires_grad_(False)
    layer.bias.sub_(layer.weight @ centre)
    return layer


def fit_baseline(network: Any, splits: dict[str, Rows], dataset: Path, info: DatasetInfo, strategy: Strategy) -> Probe:
    encoder = network.get_encoder() if network.config.is_encoder_decoder else network.base_model

    def mean_state(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        states = encoder(**inputs)[0].float()
        mask = inputs["attention_mask"]
        if states.shape[1] != mask.shape[1]:  # Funnel pools its tokens by itself, and its head reads the first
            return functional.normalize(states[:, 0])
        return functional.normalize((states * mask[:, :, None]).sum(dim=1))

    vectors = {
        split: _vectors(mean_state, network, rows, np.flatnonzero(has_label(rows.labels)), strategy)
        for split, rows in splits.items()
    }
    train = vectors.pop("train")
    labels = torch.from_numpy(splits["train"].labels).long().to(train.device)
    classes = len(info.labels or ())
    folds = folds_of(dataset, info)
    unseen = train.new_zeros(len(train), classes)
    for fold in np.unique(folds) if folds.any() else ():
        layer = _fit(train[folds != fold], labels[folds != fold], classes, _BASELINE_C)
        unseen[folds == fold] = layer(train[folds == fold]).softmax(dim=1)
    layer = _fit(train, labels, classes, _BASELINE_C)
    scores = {"train": unseen} | {split: layer(each) for split, each in vectors.items()}
    doubts = unseen.amax(dim=1) - unseen.gather(1, labels[:, None])[:, 0]
    return Probe(guesses={split: each.argmax(dim=1).tolist() for split, each in scores.items()}, doubts=doubts.tolist())


def _set_to_identity(layer: torch.nn.Linear, scale: float) -> None:
    torch.nn.init.eye_(layer.weight).mul_(scale)
    if layer.bias is not None:
        torch.nn.init.zeros_(layer.bias)


@torch.no_grad()
def add_averaging_layer(network: Any) -> None:
    """Give the first token, which is all that a stock head reads, the mean of its row's states.

    A sentence embedder keeps its meaning in that mean. An ordinary layer takes it if its attention is even, so plain
    transformers still loads the model. Queries and keys that are both zero get no gradient, and stay so.
    """
    config = network.config
    if config.model_type not in _LIKE_BERT or getattr(config, "averages_tokens", False):
        return
    layers = network.base_model.encoder.layer
    layer = copy.deepcopy(layers[-1], {id(config): config})
    for module in layer.modules():
        if isinstance(module, torch.nn.Linear):
            _set_to_identity(module, 0)
        elif isinstance(module, torch.nn.LayerNorm):
            module.reset_parameters()
    _set_to_identity(layer.attention.self.value, _GAIN)
    _set_to_identity(layer.attention.output.dense, _GAIN)
    layers.append(layer)
    config.num_hidden_layers += 1
    config.averages_tokens = True


def start_head(network: Any, rows: Rows, some: Indices, outputs: list[int], strategy: Strategy) -> None:
    """Make the head the linear model that fits these rows. `outputs` has each class's place in it."""
    last = output_layer(network, len(outputs))
    with torch.no_grad():
        for layer in (layer for name in head_of(network) for layer in network.get_submodule(name).modules()):
            if isinstance(layer, torch.nn.Linear) and layer is not last:
                _set_to_identity(layer, _WITHIN_TANH)
    seen: list[torch.Tensor] = []

    def input_of_last(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        network(**inputs)
        states = seen.pop()
        if states.ndim == 2:
            return states
        ends = inputs["attention_mask"].sum(dim=1) - 1  # a decoder's head reads the last token
        return states[torch.arange(len(states)), ends]

    with last.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        vectors = _vectors(input_of_last, network, rows, some, strategy)
    labels = torch.tensor(outputs)[rows.labels[some].astype(np.int64)].to(vectors.device)
    spread = (vectors - vectors.mean(dim=0)).norm(dim=1).mean().clamp(min=1e-6)  # networks differ widely in this
    fitted = _fit(vectors / spread, labels, len(outputs), _HEAD_C)
    fitted.weight.div_(spread)
    last.load_state_dict(fitted.state_dict(), strict=False)
