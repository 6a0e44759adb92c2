"""The check that times single operations of the fast path beside their plain forms, forwards and backwards."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from prefect_finetune.engine.fast.attention import Pack, Rule, on_a_grid
from prefect_finetune.engine.fast.loss import losses_for_logits
from prefect_finetune.engine.selftest.harness import Failed, Harness

Operation = Callable[[torch.Tensor], torch.Tensor]


def _timed(operation: Operation, values: torch.Tensor) -> tuple[float, torch.Tensor]:
    """Return the best of three times, and the gradient."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        (gradient,) = torch.autograd.grad(operation(values).float().square().sum(), values)
        gradient.sum().item()  # which waits for a GPU
        times.append(time.perf_counter() - began)
    return min(times), gradient.float()


def _compare(name: str, fast: Operation, plain: Operation, values: torch.Tensor) -> str:
    (own, found), (other, expected) = (_timed(each, values.requires_grad_()) for each in (fast, plain))
    error = (found - expected).norm() / expected.norm()
    if not error < 0.05:
        raise Failed(f"the gradient of {name} is off by {error:.0%}")
    return f"{name} {other / own:.2f}x"


def _in_tf32(matrix: torch.Tensor) -> torch.Tensor:
    torch.set_float32_matmul_precision("high")
    try:
        return matrix @ matrix.detach()
    finally:
        torch.set_float32_matmul_precision("highest")


def kernels(harness: Harness) -> str:
    device = harness.ranks.device
    scale = 8 if harness.machine.on_gpus else 1
    dtype = torch.bfloat16 if harness.machine.on_gpus and harness.machine.bf16 else torch.float32
    random = partial(torch.randn, device=device, dtype=dtype)
    pack = Pack([scale * length for length in (200, 100, 50, 25, 25)], device)
    rule = Rule(True, None, 0.125, 0)
    head = torch.nn.Linear(128 * scale, 4096 * scale, bias=False, device=device, dtype=dtype).requires_grad_(False)
    truth = torch.arange(pack.tokens, device=device)

    def fused(states: torch.Tensor) -> torch.Tensor:
        with losses_for_logits(head, truth):
            losses: torch.Tensor = head(states)
        return losses

    def whole(states: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(head(states).squeeze(0).float(), truth, reduction="none")

    def packed(inputs: torch.Tensor) -> torch.Tensor:
        return pack.attend(rule, *inputs)

    def padded(inputs: torch.Tensor) -> torch.Tensor:
        return on_a_grid(rule, pack, *inputs)

    seen = [
        _compare("variable-length attention", packed, padded, random(3, pack.tokens, 2 * scale, 64)),
        _compare("the fused loss", fused, whole, random(1, pack.tokens, head.in_features)),
    ]
    if harness.machine.on_gpus:
        square = torch.randn(4096, 4096, device=device)
        seen.append(_compare("TF32, forwards only,", _in_tf32, lambda each: each @ each.detach(), square))
    return f"speed beside the plain forms: {', '.join(seen)}"
