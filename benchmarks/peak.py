"""How much of a machine's matrix-product speed a piece of work uses."""

import json

import torch
import transformers as hf

from benchmarks.material import is_chat
from benchmarks.ours import Setting
from benchmarks.peers import DTYPES, now
from prefect_finetune.engine.fast.products import product, suits_onednn


def peak_flops(setting: Setting) -> float:
    """Return the best speed of a large product, in the faster of torch's libraries."""
    size = 8192 if setting.device == "cuda" else 2048
    matrix, times = torch.randn(size, size, device=setting.device, dtype=DTYPES[setting.precision]), []
    for multiply in [torch.nn.functional.linear, product][: 1 + suits_onednn(matrix, matrix)] * 8:
        began = now()
        multiply(matrix, matrix)
        times.append(now() - began)
    return 2 * size**3 / min(times)


def needed_flops(setting: Setting) -> int:
    """Count the products of the linear layers, for each token once. Attention and padding are not counted."""
    auto = hf.AutoModelForCausalLM if is_chat(setting.work) else hf.AutoModelForSequenceClassification
    network = auto.from_pretrained(setting.folder / "model")
    layers = [each for each in network.base_model.modules() if isinstance(each, torch.nn.Linear)]
    body, rows = sum(each.weight.numel() for each in layers), json.loads((setting.folder / "tokens.json").read_text())
    tokens = sum(len(row["input_ids"]) for row in rows)
    if not is_chat(setting.work):
        return (6 if setting.work == "bert" else 2) * body * tokens
    if setting.work == "dpo":  # a row holds the prompt twice
        tokens -= sum(row["answers"].index(1) for row in rows)
    frozen = body * tokens + network.lm_head.weight.numel() * sum(sum(row["answers"]) for row in rows)
    adapters = 16 * sum(sum(each.weight.shape) for each in layers) * tokens
    return (6 if setting.work == "dpo" else 4) * frozen + 6 * adapters  # DPO also runs the reference
