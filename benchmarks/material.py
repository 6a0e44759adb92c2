"""The models and rows of the engine's benchmark: real ones, or made-up ones of the same sizes."""

import json
import random
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

HUB = {
    "bert": "bert-base-cased",
    "lora": "HuggingFaceTB/SmolLM2-135M",
    "dpo": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "classify": "bert-base-cased",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_WORDS = 28_000


def is_chat(work: str) -> bool:
    return work in ("lora", "dpo", "generate")


def trains(work: str) -> bool:
    return work in ("bert", "lora", "dpo")


def _words(chance: random.Random, count: float) -> str:
    return " ".join(f"w{chance.randrange(_WORDS)}" for _ in range(max(1, round(count))))


def _pairs(chance: random.Random, count: int, data: Path | None) -> list[dict[str, Any]]:
    if not data:
        names = ("prompt", "chosen", "rejected")
        return [{name: _words(chance, chance.lognormvariate(3, 0.5)) for name in names} for _ in range(count)]
    found = json.loads((data / "preference/politeness_1100.json").read_text())
    return [
        {
            "prompt": f"{row['instruction']}\n{row['input']}".strip(),
            "chosen": row["chosen"],
            "rejected": row["rejected"],
        }
        for row in chance.sample([row for row in found if row["chosen"] != row["rejected"]], count)
    ]


def rows(work: str, count: int, data: Path | None) -> list[dict[str, Any]]:
    """Return distinct rows. Made-up ones have about the lengths of the real ones."""
    chance = random.Random(0)
    if work == "dpo":
        return _pairs(chance, count, data)
    if data and is_chat(work):
        lines = next(data.glob("instruct/*dolly*.jsonl")).read_text().splitlines()
        found = [row for row in map(json.loads, lines) if len(row["instruction"] + row["context"]) < 1500]
        return [
            {"prompt": f"{row['instruction']}\n{row['context']}".strip(), "completion": row["response"]}
            for row in chance.sample(found, count)
        ]
    if data:
        table = pq.read_table(next(data.glob("glue/mrpc/train*.parquet")), columns=["sentence1", "sentence2", "label"])
        return chance.sample(table.to_pylist(), count)
    if is_chat(work):
        sizes = ((min(chance.lognormvariate(3.4, 1.2), 350), chance.lognormvariate(3.8, 1.1)) for _ in range(count))
        return [{"prompt": _words(chance, a), "completion": _words(chance, min(b, 400))} for a, b in sizes]
    halves = (min(max(chance.gauss(25, 7), 8), 50) for _ in range(count))
    return [{"sentence1": _words(chance, n), "sentence2": _words(chance, n), "label": int(n * 10) % 2} for n in halves]


def write_model(work: str, folder: Path, real: bool) -> None:
    import torch
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    kind = hf.AutoModelForCausalLM if is_chat(work) else hf.AutoModelForSequenceClassification
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = {
        word: index for index, word in enumerate([*special, *(f"w{n}" for n in range(49_152 - len(special)))])
    }
    if real:
        network, tokenizer = kind.from_pretrained(HUB[work]), hf.AutoTokenizer.from_pretrained(HUB[work])
    elif is_chat(work):
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
        config = hf.LlamaConfig(
            vocab_size=49_152, num_key_value_heads=3, tie_word_embeddings=True, eos_token_id=3, **sizes
        )
        words = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="[SEP]", pad_token="[PAD]")
        tokenizer.chat_template = (
            "{% for m in messages %}w1 {{ 'w2' if m.role == 'user' else 'w3' }} {{ m.content }} [SEP] {% endfor %}"
            "{% if add_generation_prompt %}w1 w3 {% endif %}"
        )
        network = kind.from_config(config)
    else:
        network = kind.from_config(hf.BertConfig(vocab_size=28_996))
        tokenizer = hf.BertTokenizer(vocab=dict(list(vocabulary.items())[:28_996]))
    if not is_chat(work):
        network.config.id2label, network.config.label2id = {0: "0", 1: "1"}, {"0": 0, "1": 1}
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
