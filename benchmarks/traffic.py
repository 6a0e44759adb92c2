"""The bytes that one layer of an 8B Llama with LoRA moves outside its matrix products, forwards and backwards.

PYTHONPATH=.venv/liger python -m benchmarks.traffic

They are counted on fake tensors: each operation, and each of Triton's kernels, reads or writes its tensors once.
"""

from collections import Counter
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig, LlamaModel
from triton.runtime.jit import JITFunction

from prefect_finetune.engine import lora
from prefect_finetune.engine.fast import kernels
from prefect_finetune.spec.parameters import Recipe

TOKENS = 4096
CONFIG = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
NOT_ELEMENT_WISE = ("mm", "attention", "empty", "_unsafe_view", "device")
WRITTEN_IN_PLACE = {"_swiglu_backward_kernel": slice(1, 3)}


def size_of(values: object) -> int:
    return sum(each.numel() * each.element_size() for each in tree_leaves(values) if isinstance(each, torch.Tensor))


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if not operator.is_view and not any(part in operator.__name__ for part in NOT_ELEMENT_WISE):
            self.moved[operator.__name__] += size_of([arguments, result])
        return result

    def launch(self, kernel: JITFunction, *arguments: object, **_: object) -> None:
        name = kernel.__name__
        self.moved[name] += size_of([arguments, arguments[WRITTEN_IN_PLACE.get(name, slice(0))]])


def count(fused: bool) -> Counter[str]:
    with torch.device("meta"):
        network = LlamaModel(LlamaConfig(num_hidden_layers=1, **CONFIG)).bfloat16()
        lora.attach(network, Recipe(lora_rank=16), "FEATURE_EXTRACTION", [])
    if fused:
        with patch.object(kernels, "_obstacle", return_value=None):  # fake tensors have no values to try
            kernels.use_fused_kernels(network, torch.device("cpu"), torch.bfloat16)
    traffic = Traffic()
    with FakeTensorMode(), patch.object(JITFunction, "run", lambda *given, **named: traffic.launch(*given, **named)):
        for module in network.modules():
            for name, value in module.named_parameters(recurse=False):
                module._parameters[name] = torch.empty(
                    value.shape, dtype=value.dtype, requires_grad=value.requires_grad
                )
        states = torch.empty(1, TOKENS, CONFIG["hidden_size"], dtype=torch.bfloat16, requires_grad=True)
        table = torch.empty(1, TOKENS, 128, dtype=torch.bfloat16)
        with traffic:
            with torch.autocast("cpu", torch.bfloat16):
                output = network.layers[0](states, position_embeddings=(table, table))
            output.backward(torch.empty_like(output))
    return traffic.moved


if __name__ == "__main__":
    for title, moved in {"torch's operations": count(fused=False), "with Liger's kernels": count(fused=True)}.items():
        largest = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in moved.most_common(6))
        print(f"{title}: {moved.total() / 1e9:.1f} GB for {TOKENS:,} tokens ({largest})")
