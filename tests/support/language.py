"""Tiny random language models with one token to a byte, made-up rows for them, and the textbook way to train one."""

import random

import numpy as np

from tests.support.samples import FILLERS

END = "</s>"
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
FACTS = {
    "cat": "purrs",
    "dog": "barks loudly",
    "cow": "moos",
    "owl": "hoots at night",
    "bee": "hums",
    "pig": "grunts",
    "hen": "lays an egg",
    "fox": "hides",
}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT_ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in FACTS.items()]


def make_tokenizer(template=None):
    from prefect_finetune.engine.selftest.families import byte_tokenizer

    return byte_tokenizer(template)


def make_language_model(folder, kind="llama", template=None, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer(template)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "initializer_range": 0.1}
    own = {"num_key_value_heads": 2, "tie_word_embeddings": True} if kind in ("llama", "mistral") else {}
    config = AutoConfig.for_model(kind, bos_token_id=None, eos_token_id=0, **sizes | own | changes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_pairs(count, seed=0):
    chance = random.Random(seed)
    words = [chance.choices(FILLERS, k=chance.randint(1, 5)) for _ in range(count)]
    return [{"prompt": f"{n} {' '.join(each)}", "completion": " ".join(each[::-1])} for n, each in enumerate(words)]


def summed_loss(network, tokenizer, row):
    """One row by itself, in the plain template spelled out. Returns its answer's summed loss and length."""
    import torch

    prompt = tokenizer(f"### User:\n{row['prompt']}\n### Assistant:\n")["input_ids"]
    answer = tokenizer(row["completion"] + END)["input_ids"]
    ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
    return network(input_ids=ids, labels=labels).loss * len(answer), len(answer)


def plain_training(folder, rows, steps, batch_size, lr, max_grad_norm=1.0):
    """Without warm-up, and with the model's own loss. Returns each step's figures, and the network."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, network = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    groups = [
        {"params": [p for p in network.parameters() if min(p.ndim, 2) == n], "weight_decay": 0.01 * (n - 1)}
        for n in (1, 2)
    ]
    optimizer, records = torch.optim.AdamW(groups), []
    orders = (np.random.RandomState([42, epoch]).permutation(len(rows)) for epoch in range(steps))
    batches = (order[start : start + batch_size] for order in orders for start in range(0, len(rows), batch_size))
    for step, batch in zip(range(steps), batches, strict=False):
        losses, counts = zip(*(summed_loss(network, tokenizer, rows[index]) for index in batch), strict=True)
        (loss := sum(losses) / sum(counts)).backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), max_grad_norm or float("inf"))
        records.append({"loss": loss.item(), "grad_norm": norm.item()})
        for group in optimizer.param_groups:
            group["lr"] = lr * (steps - step) / steps
        optimizer.step()
        optimizer.zero_grad()
    return records, network


def make_small_smollm(folder):
    """SmolLM2's tokenizer and template on two small layers."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    config = AutoConfig.from_pretrained(SMOL, num_attention_heads=2, num_key_value_heads=1, **sizes)
    config.tie_word_embeddings = False
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    torch.nn.init.normal_(network.lm_head.weight, std=0.5)  # an adapter cannot make a frozen head surer than it is
    network.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder
