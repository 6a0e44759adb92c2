"""Writing answers."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import GenerationConfig, LogitsProcessorList

from prefect_finetune.engine.networks import cached_values
from prefect_finetune.engine.sampling import Prompt, Sampler
from prefect_finetune.engine.session import Advance, uncounted
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.chat.engine import decoding
from prefect_finetune.kinds.chat.engine.objective import ChatObjective
from prefect_finetune.kinds.chat.engine.packing import has_window
from prefect_finetune.spec.parameters import Generation

_MOST_PASSES = 16
"""A batch holds at most this many times `micro_batch_tokens`, so lowering that still saves memory."""
_CACHES_IN_ACTIVATIONS = 8
"""A token in training takes the memory of at least so many in the cache, and the two never exist at once."""


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    text: str
    end: list[int]
    """The token with which the model ended it. There is none if the token limit did."""
    reply: str | None
    """The text without its reasoning. None if the reasoning never ended."""

    @property
    def stopped(self) -> bool:
        return bool(self.end)


def _with_padding(
    model: ChatObjective, strategy: Strategy, prompts: list[list[int]], count: int, choose: Sampler
) -> list[list[int]]:
    ends = model.generation_config.eos_token_id
    width = max(map(len, prompts))
    ids = [[ends[0]] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    # Not the model's own settings, whose penalties and sampling nobody asked for.
    model.network.generation_config = GenerationConfig(max_new_tokens=count, eos_token_id=ends, pad_token_id=ends[0])
    written = model.network.generate(
        input_ids=torch.tensor(ids, device=strategy.device),
        attention_mask=torch.tensor(mask, device=strategy.device),
        logits_processor=LogitsProcessorList([choose]),
        synced_gpus=strategy.layout.splits_weights,
    )
    return list(written[:, width:].tolist())


def _continue(model: ChatObjective, strategy: Strategy, prompts: list[Prompt], options: Generation) -> list[Answer]:
    ends = model.generation_config.eos_token_id
    rows = [prompt.tokens for prompt in prompts]
    choose = Sampler(prompts, options, strategy.device)
    count = min(options.max_new_tokens, model.limit - max(map(len, rows)))
    with strategy.autocast():
        if model.padded:
            written = _with_padding(model, strategy, rows, count, choose)
        else:
            budget = strategy.layout.micro_batch_tokens
            written = decoding.write(model.network, rows, count, ends, choose.tokens, budget, strategy.device)
    if not choose.finite:
        raise NonFiniteLoss.in_outputs()
    answers = []
    for prompt, tokens in zip(rows, written, strict=True):
        length = next((index for index, token in enumerate(tokens) if token in ends), len(tokens))
        text = model.tokenizer.decode(tokens[:length], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        reply = model.chat.reply(prompt, tokens[:length])
        answers.append(Answer(tokens[:length], text, tokens[length : length + 1], reply))
    return answers


def _cache_tokens(model: ChatObjective, strategy: Strategy) -> int:
    """A GPU takes as long over one row's next token as over hundreds, so up to half of its free memory holds rows."""
    tokens = strategy.layout.micro_batch_tokens
    if model.padded:
        return tokens
    if strategy.device.type != "cuda":
        keeps_activations = model.is_trained and not strategy.layout.gradient_checkpointing
        return tokens * _CACHES_IN_ACTIVATIONS if keeps_activations else tokens
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    per_token = cached_values(model.network.config) * strategy.dtype.itemsize
    return int(max(tokens, min(tokens * _MOST_PASSES, free // 2 // per_token)))


@torch.no_grad()
def answer(
    model: ChatObjective, strategy: Strategy, prompts: list[Prompt], options: Generation, advance: Advance = uncounted
) -> list[Answer]:
    """Every rank must call this, and gets all the answers in the order of the prompts."""
    lengths = np.array([len(prompt.tokens) + options.max_new_tokens for prompt in prompts], dtype=np.int64)
    # Ranks that share weights must take their steps together, which transformers sees to.
    is_stock = strategy.layout.splits_weights or has_window(
        model.network, min(int(lengths.max(initial=0)), model.limit)
    )
    # A prompt near the model's limit goes alone, or it would shorten its neighbours' answers.
    lengths[lengths > model.limit] += strategy.layout.micro_batch_tokens * _MOST_PASSES
    samples_of = np.cumsum([prompt.sample == 0 for prompt in prompts], dtype=np.int64)
    own: list[tuple[int, Answer]] = []
    model.network.eval()
    with model.unpacked() if is_stock else nullcontext():
        budget = _cache_tokens(model, strategy)
        shares = strategy.share_of(np.arange(len(prompts)), lengths, padded=True, budget=budget, groups=samples_of)
        for batch, counts in shares:
            answers = _continue(model, strategy, [prompts[index] for index in batch], options)
            if counts:
                own += zip(batch.tolist(), answers, strict=True)
            advance(len(batch) * strategy.accelerator.num_processes)
    found = dict(gather_object(own))
    return [found[index] for index in range(len(prompts))]
