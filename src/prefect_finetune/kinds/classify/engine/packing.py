"""A classifier on packed rows. Hooks turn the one long row back into a row each, where the head expects that."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast import trial
from prefect_finetune.engine.fast.attention import Pack
from prefect_finetune.engine.fast.states import LIKE_BERT, positions_in
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import send

# The module after which only the tokens that the head reads go on. So the last feed-forward sees no others.
_CUTS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(LIKE_BERT, lambda body: body.encoder.layer[-1].attention),
    "distilbert": lambda body: body.transformer.layer[-1].sa_layer_norm,
    "modernbert": lambda body: body.final_norm,
}
_DECODERS = ("llama", "gpt_neox")
_TRIAL_TOKENS = 80


class Packer:
    """Hooks that let a classifier read packed rows. They do nothing in a call that has no `pack`."""

    def __init__(self, network: Any) -> None:
        config = network.config
        body = network.base_model
        self._pad = config.pad_token_id or 0
        self._decoder = config.model_type in _DECODERS
        self._averages = getattr(config, "classifier_pooling", None) == "mean"
        self._body = body
        self._pack: Pack | None = None
        self._read = self._scores = torch.empty(0)
        self.hooks = [network.register_forward_pre_hook(self._begin, with_kwargs=True)]
        if self._decoder:
            self.hooks.append(network.score.register_forward_hook(self._keep_scores))
            # Before any hook of a strategy, which looks for the tensors that gradients will come from.
            self.hooks.append(network.register_forward_hook(self._give_scores, prepend=True))
        else:
            self.hooks.append(_CUTS[config.model_type](body).register_forward_hook(self._cut))

    def _begin(self, module: Any, arguments: Any, options: dict[str, Any]) -> None:
        self._pack = options.get("pack")  # it outlasts the call, since gradient checkpointing repeats the layers

    def _cut(self, module: Any, arguments: Any, output: Any) -> Any:
        if self._pack is None:
            return None
        states = (output[0] if isinstance(output, tuple) else output).squeeze(0)
        if self._averages:
            sums = states.new_zeros(len(self._pack.lengths), states.shape[1], dtype=torch.float32)
            sums = sums.index_add(0, self._read, states.float())
            rows = (sums / self._pack.bounds.diff()[:, None]).to(states.dtype)
        else:
            rows = states.index_select(0, self._read)
        return (rows[:, None], *output[1:]) if isinstance(output, tuple) else rows[:, None]

    def _keep_scores(self, module: Any, arguments: Any, output: torch.Tensor) -> None:
        self._scores = output

    def _give_scores(self, module: Any, arguments: Any, output: Any) -> None:
        if self._pack:
            output.logits = self._scores.squeeze(0).index_select(0, self._read)

    def inputs(self, arrays: dict[str, Indices], lengths: Indices, device: torch.device) -> dict[str, Any]:
        """The network's keyword arguments, from each array's rows end to end."""
        if not lengths.all():  # a row needs a token to be read from
            empty = (np.cumsum(lengths) - lengths)[lengths == 0]
            arrays = {
                name: np.insert(each, empty, self._pad if name == "input_ids" else 0) for name, each in arrays.items()
            }
        pack = Pack(np.maximum(lengths, 1).tolist(), device)
        positions = positions_in(pack, arrays["input_ids"], self._body)
        counted = arrays["input_ids"] != self._pad
        read = pack.owners if self._averages else pack.starts
        if self._decoder:
            read = pack.starts + np.maximum.reduceat(positions * counted, pack.starts)
        self._read = send(read, device)
        sent = pack.inputs(*arrays.values(), positions)
        options = {"use_cache": False} if self._decoder else {}
        return dict(zip([*arrays, "position_ids"], sent, strict=True)) | {"pack": pack} | options


def start_packing(network: Any, strategy: Strategy, longest: int) -> Packer | str:
    """A packer for the network, or the reason why it has none. Every rank must call this."""
    family = network.config.model_type
    if family not in (*_CUTS, *_DECODERS) or "transformers_modules" in type(network).__module__:
        return f"packing is not known to suit {family} models"
    packer = Packer(network)
    device = strategy.device

    def packed(rows: list[Indices]) -> Any:
        inputs = packer.inputs({"input_ids": np.concatenate(rows)}, np.array(list(map(len, rows))), device)
        return network(**inputs).logits[1]

    def stock(rows: list[Indices]) -> Any:
        ids = send(rows[1][None], device)
        return network(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0]

    if obstacle := trial.start_packing(network, strategy, min(longest, _TRIAL_TOKENS), stock, packed):
        for hook in packer.hooks:
            hook.remove()
    return obstacle or packer
