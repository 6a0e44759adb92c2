"""Writing answers. An answer depends on its prompt and its own seed, and not on the batch or the rank."""

from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, TopPLogitsWarper

from prefect_finetune.engine.language.model import LanguageModel
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.spec.parameters import Generation


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    row: int = 0
    sample: int = 0


@dataclass(frozen=True)
class Answer:
    text: str
    stopped: bool
    """Whether the model ended it, and not the token limit."""


class _Choose(LogitsProcessor):
    """Leaves one token to each row. transformers would draw for the whole batch from one stream of numbers."""

    def __init__(self, prompts: list[Prompt], options: Generation, device: torch.device) -> None:
        self._options, self._step = options, 0
        self.finite = torch.tensor(True, device=device)
        draws = [np.random.RandomState([options.seed, p.row, p.sample]).random(options.max_new_tokens) for p in prompts]
        self._draws = torch.from_numpy(np.stack(draws)).to(device)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.finite &= scores.amax(dim=1).isfinite().all()
        if not self._options.temperature:
            return scores
        scores = scores / self._options.temperature
        if self._options.top_p < 1:
            scores = TopPLogitsWarper(self._options.top_p)(input_ids, scores)
        cumulative = scores.double().softmax(dim=1).cumsum(dim=1)
        chosen = (cumulative <= self._draws[:, self._step, None] * cumulative[:, -1:]).sum(dim=1, keepdim=True)
        self._step += 1
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)


def _continue(model: LanguageModel, strategy: Strategy, prompts: list[Prompt], options: Generation) -> list[Answer]:
    ends, width = model.generation_config.eos_token_id, max(len(prompt.tokens) for prompt in prompts)
    ids = [[ends[0]] * (width - len(prompt.tokens)) + prompt.tokens for prompt in prompts]
    mask = [[0] * (width - len(prompt.tokens)) + [1] * len(prompt.tokens) for prompt in prompts]
    choose = _Choose(prompts, options, strategy.device)
    # Not the model's own settings, whose penalties and sampling nobody asked for.
    model.network.generation_config = GenerationConfig(
        max_new_tokens=min(options.max_new_tokens, model.limit - width), eos_token_id=ends, pad_token_id=ends[0]
    )
    with strategy.autocast():
        written = model.network.generate(
            input_ids=torch.tensor(ids, device=strategy.device),
            attention_mask=torch.tensor(mask, device=strategy.device),
            logits_processor=LogitsProcessorList([choose]),
            synced_gpus=strategy.layout.splits_weights,
        )
    if not choose.finite:
        raise NonFiniteLoss("The model gives NaN or infinite outputs. Set precision=fp32, or train it again.")
    answers = []
    for tokens in written[:, width:].tolist():
        length = next((index for index, token in enumerate(tokens) if token in ends), len(tokens))
        text = model.tokenizer.decode(tokens[:length], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        answers.append(Answer(text, length < len(tokens)))
    return answers


@torch.no_grad()
def answer(model: LanguageModel, strategy: Strategy, prompts: list[Prompt], options: Generation) -> list[Answer]:
    """Every rank must call this, and gets all the answers in the order of the prompts."""
    model.unpack()
    model.network.eval()
    lengths = np.array([len(prompt.tokens) + options.max_new_tokens for prompt in prompts], dtype=np.int64)
    # A prompt near the model's limit goes alone, or it would shorten its neighbours' answers.
    lengths[lengths > model.limit] += strategy.layout.micro_batch_tokens
    own = []
    for batch, counts in strategy.share_of(np.arange(len(prompts)), lengths, padded=True):
        answers = _continue(model, strategy, [prompts[index] for index in batch], options)
        own += list(zip(batch.tolist(), answers, strict=True)) * counts
    found = dict(gather_object(own))
    return [found[index] for index in range(len(prompts))]
