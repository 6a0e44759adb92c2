"""A network's output for every token of some rows, from packed rows or from padded ones."""

from typing import Any

import numpy as np
import torch

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast import trial
from prefect_finetune.engine.fast.attention import PACKED, Pack
from prefect_finetune.engine.networks import fewest_tokens
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import send

LIKE_BERT = ("bert", "roberta", "xlm-roberta", "camembert", "electra", "mpnet")
_FAMILIES = (*LIKE_BERT, "distilbert", "modernbert", "llama", "qwen3")
_TRIAL_TOKENS = 80


def positions_in(pack: Pack, ids: Indices, body: Any) -> Indices:
    """RoBERTa's positions start after its padding index, and pass over a padding token in the text."""
    pad = getattr(getattr(body, "embeddings", None), "padding_idx", None)
    if pad is None:
        return pack.positions
    counted = ids != pad
    before = np.cumsum(counted) - counted
    return np.asarray((before - before[pack.starts][pack.owners] + 1) * counted + pad)


def padded(
    ids: Indices, lengths: Indices, pad: int, device: torch.device, least_width: int = 1
) -> tuple[torch.Tensor, ...]:
    """From rows end to end: [rows, longest] of tokens, its attention mask, and each token's cell in them."""
    real = np.arange(max(least_width, lengths.max())) < lengths[:, None]
    grid = np.full(real.shape, pad, dtype=np.int64)
    grid[real] = ids
    return tuple(send(each, device) for each in (grid, real.astype(np.int64), np.flatnonzero(real)))


def logits_at(module: Any, cells: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
    """[cells, vocabulary] of padded rows."""
    # `logits_to_keep` takes the same places of every row, so the states are chosen on their way into the head.
    head = getattr(module, "module", module).get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, states: states[0].flatten(0, 1).index_select(0, cells)[None]):
        logits: torch.Tensor = module(**inputs, use_cache=False).logits
    if logits.shape[:2] == (1, len(cells)):
        return logits.squeeze(0)
    return logits.flatten(0, 1)[cells]  # of a network that uses its head's weights without calling it


def token_states(module: Any, ids: Indices, lengths: Indices, device: torch.device) -> torch.Tensor:
    """[tokens, width] of the network's first output: its logits, or its last states if it has no head."""
    network = getattr(module, "module", module)
    options = {"use_cache": False} if getattr(network.config, "use_cache", False) else {}
    if network.config._attn_implementation == PACKED:
        pack = Pack(lengths.tolist(), device)
        inputs, positions = pack.inputs(ids, positions_in(pack, ids, network.base_model))
        states: torch.Tensor = module(input_ids=inputs, position_ids=positions, pack=pack, **options)[0]
        return states.squeeze(0)
    inputs, mask, cells = padded(ids, lengths, network.config.pad_token_id or 0, device, fewest_tokens(network.config))
    rows: torch.Tensor = module(input_ids=inputs, attention_mask=mask, **options)[0]
    return rows.flatten(0, 1).index_select(0, cells)


def start_packing(network: Any, strategy: Strategy, longest: int) -> str | None:
    """Switch the network to packed rows, or say why it cannot take them. Every rank must call this."""
    if network.config._attn_implementation == PACKED:  # a base model is scored in its adapter's network
        return None
    family = network.config.model_type
    if family not in _FAMILIES or "transformers_modules" in type(network).__module__:
        return f"packing is not known to suit {family} models"

    def second(rows: list[Indices]) -> torch.Tensor:
        states = token_states(network, np.concatenate(rows), np.array(list(map(len, rows))), strategy.device)
        return states[len(rows[0]) :][: len(rows[1])]

    return trial.start_packing(network, strategy, min(longest, _TRIAL_TOKENS), second, second)
