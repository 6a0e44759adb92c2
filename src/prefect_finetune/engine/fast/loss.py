"""Losses over a large vocabulary, a few rows at a time. torch's own keep two more copies in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from prefect_finetune.engine.fast.products import linear
from prefect_finetune.planning.memory import HEAD_ROWS, LOGITS_AT_ONCE

_GAIN = 1024
"""Keeps small probabilities from underflowing in fp16. As a power of two, it changes no other value."""


def _parts(*tensors: torch.Tensor) -> Any:
    logits = tensors[0]
    rows = max(1, LOGITS_AT_ONCE["cuda" if is_fake(logits) else logits.device.type] // logits.shape[1])
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(logits, truth)
        chances = [part.log_softmax(1, dtype=torch.float32).gather(1, own) for part, own in _parts(logits, truth)]
        return -torch.cat(chances)[:, 0]

    @staticmethod
    def backward(context: Any, weights: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, truth = context.saved_tensors
        gradient = torch.empty_like(logits)
        for part, own, weight, result in _parts(logits, truth, weights[:, None], gradient):
            chances = part.softmax(1, dtype=torch.float32)
            result.copy_(chances.scatter_(1, own, chances.gather(1, own) - 1).mul_(weight))
        return gradient, None


def token_losses(logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """logits: [tokens, vocabulary] in any precision. truth: [tokens]. Returns [tokens] in fp32."""
    losses: torch.Tensor = _CrossEntropy.apply(logits, truth[:, None])  # type: ignore[no-untyped-call]
    return losses


def _log_ratios(logits: torch.Tensor, others: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the first distribution, and the logarithm of its ratio to the second."""
    logs = logits.log_softmax(1, dtype=torch.float32)
    ratios = logs - others.log_softmax(1, dtype=torch.float32)
    return logs.exp_(), ratios


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        divergences = torch.cat([torch.mul(*_log_ratios(*part)).sum(1) for part in _parts(logits, others)])
        context.save_for_backward(logits, others, divergences)
        return divergences

    @staticmethod
    def backward(context: Any, weights: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, others, divergences = context.saved_tensors
        gradient = torch.empty_like(logits)
        for part, other, own, weight, result in _parts(
            logits, others, divergences[:, None], weights[:, None], gradient
        ):
            chances, ratios = _log_ratios(part, other)
            result.copy_(ratios.sub_(own).mul_(chances).mul_(weight))
        return gradient, None


def token_divergences(logits: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """KL(logits || others) of each token, in fp32. Both are [tokens, vocabulary], and the second gets no gradient."""
    divergences: torch.Tensor = _Divergence.apply(logits, others)  # type: ignore[no-untyped-call]
    return divergences


def _losses_leaving_slopes(logits: torch.Tensor, truth: torch.Tensor, needs_slopes: bool = True) -> torch.Tensor:
    """Return each token's loss, and overwrite its logits with `_GAIN` times their gradient."""
    losses = []
    for part, own in _parts(logits, truth):
        logs = part.log_softmax(1, dtype=torch.float32)
        losses.append(-logs.gather(1, own))
        if needs_slopes:
            part.copy_(logs.exp_().scatter_(1, own, logs.gather(1, own) - 1).mul_(_GAIN))
    return torch.cat(losses)


class _FrozenHeadLoss(torch.autograd.Function):
    """With a frozen head, a token's gradient is known up to a factor as soon as its logits are."""

    @staticmethod
    def forward(context: Any, states: torch.Tensor, weight: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        rows = HEAD_ROWS["cuda" if is_fake(states) else states.device.type]
        losses = []
        slopes = []
        for some, truths in zip(states.split(rows), truth.split(rows), strict=True):
            logits = linear(some, weight)
            losses.append(_losses_leaving_slopes(logits, truths, context.needs_input_grad[0]))
            if context.needs_input_grad[0]:
                slopes.append(linear(logits, weight.T))
        context.save_for_backward(*slopes)
        return torch.cat(losses)

    @staticmethod
    def backward(context: Any, factors: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return torch.cat(context.saved_tensors) * (factors / _GAIN), None, None


class _TrainedHeadLoss(torch.autograd.Function):
    """The weight's gradient has to wait for each token's factor, so the logits are kept, as their own gradient."""

    @staticmethod
    def forward(context: Any, states: torch.Tensor, weight: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        logits = linear(states, weight)
        losses = _losses_leaving_slopes(logits, truth)
        context.save_for_backward(states, weight, logits)
        return losses

    @staticmethod
    def backward(context: Any, factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        states, weight, slopes = context.saved_tensors
        for part, own in _parts(slopes, factors / _GAIN):
            part.mul_(own)
        return linear(slopes, weight.T), slopes.T @ states, None


@contextmanager
def losses_for_logits(head: Any, truth: torch.Tensor) -> Iterator[None]:
    """Have a head give [1, tokens, 1] of losses. Unless it is trained, the logits of all tokens never exist at once."""

    def forward(states: torch.Tensor) -> Any:
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
        arguments = states.squeeze(0).to(dtype), head.weight.to(dtype), truth[:, None]
        fused = _TrainedHeadLoss if head.weight.requires_grad and torch.is_grad_enabled() else _FrozenHeadLoss
        return fused.apply(*arguments)[None]  # type: ignore[no-untyped-call]

    before = head.forward
    head.forward = forward
    try:
        yield
    finally:
        head.forward = before
