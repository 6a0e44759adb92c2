"""The models and rows of the engine's benchmark: real ones, or made-up ones of the same sizes."""

import json
import random
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

HUB = {
    "bert": "bert-base-cased",
    "lora": "HuggingFaceTB/SmolLM2-135M",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
HUB["classify"] = HUB["bert"]
_WORDS = 28_000


def is_chat(work: str) -> bool:
    return work in ("lora", "generate")


def _words(chance: random.Random, count: float) -> str:
    return " ".join(f"w{chance.randrange(_WORDS)}" for _ in range(max(1, round(count))))


def rows(work: str, count: int, data: Path | None) -> list[dict[str, Any]]:
    """Made-up rows have about the lengths of MRPC's and Dolly's."""
    chance = random.Random(0)
    if data and is_chat(work):
        lines = next(data.glob("instruct/*dolly*.jsonl")).read_text().splitlines()
        found = [row for row in map(json.loads, lines) if len(row["instruction"] + row["context"]) < 1500]
        return [
            {"prompt": f"{row['instruction']}\n{row['context']}".strip(), "completion": row["response"]}
            for row in chance.choices(found, k=count)
        ]
    if data:
        table = pq.read_table(next(data.glob("glue/mrpc/train*.parquet")), columns=["sentence1", "sentence2", "label"])
        return chance.choices(table.to_pylist(), k=count)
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
