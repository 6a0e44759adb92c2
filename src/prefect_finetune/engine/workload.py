"""The sizes of a job, from the network's skeleton and the rows' lengths."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from prefect_finetune.engine import lora
from prefect_finetune.engine.files import ModelFiles
from prefect_finetune.engine.networks import cached_values, has_separate_experts, layers_of, linear_layers, towers_of
from prefect_finetune.engine.tokens import Tokens
from prefect_finetune.errors import InputError
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.spec.workload import Shape, Workload

COUNTS_FILE = "counts.json"
_ATTENTION_DROPOUT = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop")


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _embedding_sizes(network: Any) -> tuple[int, int]:
    if network.config.model_type == "canine":  # it hashes characters, and has no table of tokens
        return 0, network.config.hidden_size
    vocabulary, hidden = network.get_input_embeddings().weight.shape
    return vocabulary, hidden


def shape_of(files: ModelFiles[Any], recipe: Recipe | None) -> Shape:
    network = files.skeleton
    config = files.config.get_text_config()
    layers = layers_of(network) or [network]
    linear = linear_layers(network).values()
    adapted = lora.adapted_sizes(network, recipe.lora_targets if recipe else None)
    vocabulary, hidden = _embedding_sizes(network)
    heads = getattr(config, "num_attention_heads", 0)
    # A mixture's experts are one tensor of [experts, inputs, outputs], and a token visits a few of them.
    experts = sum(sum(value.shape[1:]) for value in network.parameters() if value.ndim == 3)
    dropout = recipe.dropout if recipe else None
    if dropout is None:
        dropout = any(getattr(config, name, 0) for name in _ATTENTION_DROPOUT)
    return Shape(
        layers=len(layers),
        hidden=hidden,
        vocabulary=vocabulary if files.has_language_head else 0,
        layer_parameters=sum(map(_count, layers)) // len(layers),
        linear_parameters=sum(inputs * outputs for inputs, outputs in linear),
        head_parameters=sum(_count(network.get_submodule(name)) for name in files.trained_head(network)),
        tower_parameters=sum(_count(network.get_submodule(name)) for name in towers_of(network)),
        largest_tensor=max(value.numel() for value in network.parameters()),
        activations=sum(map(sum, linear)) + experts * getattr(config, "num_experts_per_tok", 0),
        cache=cached_values(config) if files.has_language_head else 0,
        heads=heads * len(layers),
        dropout_heads=heads * len(layers) if dropout else 0,
        adapted_inputs=sum(inputs for inputs, _ in adapted),
        adapted_outputs=sum(outputs for _, outputs in adapted),
        can_checkpoint=network.supports_gradient_checkpointing,
        has_separate_experts=has_separate_experts(network),
    )


def measure(
    files: ModelFiles[Any], info: DatasetInfo, tokens: Path, max_length: int, recipe: Recipe | None
) -> Workload:
    counts = json.loads((tokens / COUNTS_FILE).read_bytes())
    left_out = {split: count["left_out"] for split, count in counts.items() if count.get("left_out")}
    for split in info.splits if recipe else info.held_out:
        if left_out.get(split) == info.splits[split].rows:
            raise InputError(
                f"max_length: {max_length:,} tokens leave no room for an answer in any of the {left_out[split]:,} "
                f"rows of {split}. Raise it, or shorten the prompts."
            )
    splits = [Tokens(tokens, split) for split in info.splits]
    for rows in splits:
        files.require_embeddings(rows)
    if recipe:
        files.require_trainable(recipe)
    windows = {split: count["windows"] for split, count in counts.items() if count.get("windows")}
    rows_of = {split: size.rows - left_out.get(split, 0) + windows.get(split, 0) for split, size in info.splits.items()}
    lengths = np.concatenate([rows.lengths for rows in splits])
    return Workload(
        parameters=files.skeleton.num_parameters(),
        active_parameters=files.skeleton.num_parameters(exclude_embeddings=True),
        tokens_per_row=round(int(lengths.sum()) / max(1, sum(rows_of.values())), 1),
        max_length=max_length,
        cut={split: count["cut"] for split, count in counts.items()},
        left_out=left_out,
        windows=windows,
        longest_row=max(1, int(lengths.max())),
        held_out_tokens=sum(rows_of[split] for split in info.held_out) * int(lengths.max()) if recipe else 0,
        row_deviation=round(float(lengths.std()), 1),
        answer_share=round(sum(c.get("answer_tokens", 0) for c in counts.values()) / max(1, int(lengths.sum())), 3),
        quantized=files.is_quantized,
        takes_fp16=files.takes_fp16,
        concerns=files.concerns(sum(map(Counter, counts.values()), Counter[str]())),
        shape=shape_of(files, recipe),
    )
