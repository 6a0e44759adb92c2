"""Liger's kernels for RMSNorm, RoPE and SwiGLU. Each makes one pass over its tensors where torch makes several.

A module gets one only if that gives the module's own outputs and gradients in a trial on the device. The trial has
weights of its own, so it needs no other rank.
"""

import copy
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from prefect_finetune.errors import is_out_of_memory

_ROPE = "apply_rotary_pos_emb"
_SCALED_FROM_ONE = ("GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm", "Qwen3NextRMSNorm", "Qwen3_5RMSNorm")
_TRIAL_TOKENS = 8
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.03}

Random = Callable[..., torch.Tensor]
"""From a shape, a tensor on the device and in the run's precision."""
Trial = tuple[Callable[..., Any], Callable[..., Any], list[torch.Tensor]]
"""The stock operation, the fused one, and inputs for both."""


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def _is_norm(module: Any) -> bool:
    return type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", None) is not None


def _width(norm: Any) -> int:
    return int(getattr(norm.weight, "ds_shape", norm.weight.shape)[-1])


def _normalise(module: Any, states: torch.Tensor) -> Any:
    from liger_kernel.ops import LigerRMSNormFunction

    epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    offset, casting = (1.0, "gemma") if type(module).__name__ in _SCALED_FROM_ONE else (0.0, "llama")
    overwrites_gradient = False  # a residual connection may need it too
    return LigerRMSNormFunction.apply(states, module.weight, epsilon, offset, casting, overwrites_gradient)


def _norm_trial(module: Any, random: Random) -> Trial:
    twin = copy.copy(module)

    def call(forward: Callable[..., Any], states: torch.Tensor, weight: torch.Tensor) -> Any:
        twin._parameters = {"weight": weight}
        return forward(twin, states)

    inputs = [random(1, _TRIAL_TOKENS, _width(module)), random(_width(module))]
    return partial(call, type(module).forward), partial(call, _normalise), inputs


def _is_gated(module: Any) -> bool:
    parts = {name for name, _ in module.named_children()}
    return parts == {"gate_proj", "up_proj", "down_proj", "act_fn"} and "SiLU" in type(module.act_fn).__name__


def _feed_forward(module: Any, states: torch.Tensor) -> Any:
    from liger_kernel.ops import LigerSiLUMulFunction

    return module.down_proj(LigerSiLUMulFunction.apply(module.gate_proj(states), module.up_proj(states)))


def _gate_trial(module: Any, random: Random) -> Trial:
    twin = copy.copy(module)

    def call(forward: Callable[..., Any], gates: torch.Tensor, values: torch.Tensor) -> Any:
        projections = {"gate_proj": torch.clone, "up_proj": lambda _: values.clone(), "down_proj": torch.clone}
        twin._modules = dict(module._modules) | projections
        return forward(twin, gates)

    # They are large, since some models clamp them.
    inputs = [10 * random(1, _TRIAL_TOKENS, module.gate_proj.out_features) for _ in range(2)]
    return partial(call, type(module).forward), partial(call, _feed_forward), inputs


def _modeling(module: Any) -> Any:
    return sys.modules[type(module).__module__]


def _rotates(module: Any) -> bool:
    is_attention = type(module).__name__.endswith("Attention") and hasattr(module, "head_dim")
    return is_attention and hasattr(_modeling(module), _ROPE)


def _rotate(queries: torch.Tensor, keys: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
    """queries and keys: [1, heads, tokens, size]. cos and sin: [1, tokens, size]."""
    # Liger's usual form writes into its inputs, which an earlier operation may have kept for the way back.
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    by_token = queries.transpose(1, 2), keys.transpose(1, 2)
    rotated = LigerStridedRopeFunction.apply(*by_token, cos[0], sin[0], queries.shape[-1], 1)
    return tuple(each.transpose(1, 2) for each in rotated)


def _attend(module: Any, *arguments: Any, **options: Any) -> Any:
    """Attention finds its rotation among its file's names, so that is where it is replaced, for this call alone."""
    stock = getattr(_modeling(module), _ROPE)

    def rotate(*tensors: Any, **settings: Any) -> Any:
        is_as_tried = len(tensors) == 4 and not settings and tensors[2].shape == (1, *tensors[0].shape[2:])
        return _rotate(*tensors) if is_as_tried else stock(*tensors, **settings)

    setattr(_modeling(module), _ROPE, rotate)
    try:
        return type(module).forward(module, *arguments, **options)
    finally:
        setattr(_modeling(module), _ROPE, stock)


def _rope_trial(module: Any, random: Random) -> Trial:
    angles = random(1, _TRIAL_TOKENS, module.head_dim // 2).repeat(1, 1, 2)
    table = {"cos": angles.cos(), "sin": angles.sin()}
    inputs = [random(1, _TRIAL_TOKENS, heads, module.head_dim).transpose(1, 2) for heads in (4, 2)]
    return partial(getattr(_modeling(module), _ROPE), **table), partial(_rotate, **table), inputs


@dataclass(frozen=True)
class _Kernel:
    name: str
    suits: Callable[[Any], bool]
    forward: Callable[..., Any]
    trial: Callable[[Any, Random], Trial]


_KERNELS = (
    _Kernel("RMSNorm", _is_norm, _normalise, _norm_trial),
    _Kernel("RoPE", _rotates, _attend, _rope_trial),
    _Kernel("SwiGLU", _is_gated, _feed_forward, _gate_trial),
)


@torch.enable_grad()
def _results(operation: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return its outputs, and the gradient of each input."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    outputs = operation(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    pulls = [torch.arange(each.numel()).cos().view(each.shape).to(each) for each in outputs]
    return [each.detach().float() for each in (*outputs, *torch.autograd.grad(outputs, inputs, pulls))]


def _obstacle(kernel: _Kernel, module: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    seeded = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=seeded).to(device, dtype)

    try:
        stock, fused, inputs = kernel.trial(module, random)
        pairs = zip(_results(fused, inputs), _results(stock, inputs), strict=True)
        agrees = all((found - expected).norm() <= _TOLERANCES[dtype] * expected.norm() for found, expected in pairs)
    except Exception as error:  # Triton's own errors share no class with those of the compiler that it calls
        if is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return f"it failed in a trial ({cause})"
    return None if agrees else "it gave other values in a trial"


def _groups(network: Any, kernel: _Kernel) -> list[list[Any]]:
    """Return the modules that it suits, by their class. One trial speaks for a class."""
    groups: dict[type, list[Any]] = {}
    for module in network.modules():
        is_stock = type(module).__module__.startswith("transformers.") and "forward" not in vars(module)
        if is_stock and kernel.suits(module):
            groups.setdefault(type(module), []).append(module)
    return list(groups.values())


def use_fused_kernels(network: Any, device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """Give the network the kernels that suit it. Return, for each of those, why it goes without, or None."""
    obstacles: dict[str, str | None] = {}
    for kernel in _KERNELS:
        for modules in _groups(network, kernel):
            obstacle = None if find_spec("liger_kernel") else "the liger extra is not installed"
            for each in {torch.float32, dtype}:  # fp32 shows a difference that 16 bits would hide
                obstacle = obstacle or _obstacle(kernel, modules[0], device, each)
            obstacles[kernel.name] = obstacles.get(kernel.name) or obstacle
            for module in () if obstacle else modules:
                module.forward = partial(kernel.forward, module)
    return obstacles
