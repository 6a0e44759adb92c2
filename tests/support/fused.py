"""`python -m tests.support.fused FOLDER` runs Liger's kernels, and writes what it found to found.json there.

It is a process of its own because Triton must be told to interpret before it is imported.
"""

import copy
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import triton.language as tl
from liger_kernel.ops import rms_norm
from transformers import AutoConfig, AutoModelForCausalLM
from triton.runtime import interpreter

from prefect_finetune.engine.fast import kernels
from tests.support.bench import Bench, history
from tests.support.language import FACT_ROWS, make_language_model

SIZES = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1, "initializer_range": 0.2, "pad_token_id": 0}
CASES = {
    "llama": ("llama", {}, torch.float32),
    "llama in fp16": ("llama", {}, torch.float16),
    "qwen3": ("qwen3", {}, torch.float32),
    "gemma3": ("gemma3_text", {}, torch.float32),
    "a part of each head rotates": ("phi3", {"partial_rotary_factor": 0.5}, torch.float32),
    "neighbours rotate together": ("helium", {}, torch.float32),
    "a gate is scaled": ("falcon_h1", {"mlp_multipliers": [0.99, 1.0], "mamba_d_ssm": 128}, torch.float32),
}


def complete_the_interpreter():
    """Unlike the compiler, it has no libdevice, and leaves a float argument a Python number."""
    convert = interpreter._implicit_cvt

    def as_compiled(value):
        if isinstance(value, float):
            return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
        return convert(value)

    interpreter._implicit_cvt = as_compiled
    rms_norm.rsqrt = lambda value: tl.rsqrt(value)


def outputs_and_gradients(network):
    logits = network(input_ids=torch.arange(1, 8)[None], use_cache=False).logits
    gradients = torch.autograd.grad(logits.float().sin().mean(), list(network.parameters()))
    return logits.float(), torch.cat([each.flatten().float() for each in gradients])


def operations_of(tensor):
    seen = set()
    waiting = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return sorted({node.name() for node in seen if node.name().startswith("Liger")})


def beside_stock(family, changes, dtype):
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | changes), dtype=dtype)
    for weight in stock.parameters():  # a norm's starts at 0 or 1
        weight.data += 0.1 * torch.randn_like(weight)
    fused = copy.deepcopy(stock)
    obstacles = kernels.use_fused_kernels(fused, torch.device("cpu"), dtype)
    found = outputs_and_gradients(fused)
    expected = outputs_and_gradients(stock)
    return {
        "obstacles": obstacles,
        "operations": operations_of(found[0]),
        "stock_operations": operations_of(expected[0]),
        "error": max(((one - other).norm() / other.norm()).item() for one, other in zip(found, expected, strict=True)),
    }


def trained(folder):
    bench = Bench(folder)
    model = make_language_model(bench.scratch(), num_hidden_layers=1)
    recipe = {"max_steps": 2, "batch_size": 1, "lora_rank": 2, "gradient_checkpointing": True}
    steps = history(bench.train(bench.conversations(FACT_ROWS[:2], FACT_ROWS[2:3]), model, **recipe))["steps"]
    return {"notes": bench.notes, "figures": [step[name] for step in steps for name in ("loss", "grad_norm")]}


def without_a_compiler(*_, **__):
    raise RuntimeError("Failed to find C compiler.\nPlease specify one.")


def main(folder):
    complete_the_interpreter()
    found = {name: beside_stock(*case) for name, case in CASES.items()}
    found["fused job"] = trained(folder)
    kernels._rotate = without_a_compiler
    found["no compiler"] = beside_stock(*CASES["llama"])
    del os.environ["TRITON_INTERPRET"]
    found["plain job"] = trained(folder)
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
