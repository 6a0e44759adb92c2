"""For each kind of training, made-up rows that a tiny model can learn, and how stock libraries load its models."""

import json
import random
from collections.abc import Callable
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.language import make_pairs
from tests.support.samples import CUES, FILLERS, make_rows


class Sample(NamedTuple):
    rows: Callable[[int, int], list[dict]]
    """From a count and a seed."""
    base: str
    """The fixture of a model to start from."""
    auto_class: str
    metric: str
    """One that goes on improving for 40 steps."""
    options: dict
    """Of the deployment, besides the recipe."""
    text_column: str | None = None
    """What to predict from, where the rows leave a choice."""
    as_served: Callable = lambda prediction: prediction
    """What MLflow's answer equals, from the prediction that predict/batch gives."""
    extras: Callable = lambda fixture: {}
    """From a function that gets a fixture, to what training and scoring need besides the model and the rows."""


def _as_json_spans(spans):
    return json.dumps([{name: each[name] for name in ("start", "end", "label")} for each in spans])


def labelled_texts(count, seed):
    return [{"text": row["sentence"], "label": "ab"[row["label"]]} for row in make_rows("sst2", count, seed)]


def preferences(count, seed=0):
    """The chosen answer says please."""
    chance = random.Random(seed)
    prompts = [f"{number} {chance.choice(FILLERS)}" for number in range(seed * 1000, seed * 1000 + count)]
    return [
        {"prompt": prompt, "chosen": f"{chance.choice(FILLERS)} please", "rejected": f"{chance.choice(FILLERS)} now"}
        for prompt in prompts
    ]


def tagged_tokens(count, seed=0):
    """Colours are entities. Their letters vary in case, which a dictionary minds and the tiny model does not."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        tokens = chance.choices(FILLERS, k=chance.randint(2, 9))
        tags, start, colours = ["O"] * len(tokens), chance.randrange(len(tokens)), chance.sample(CUES[:2], 1)
        colours += ["blue"] * chance.randrange(2)
        tokens[start:start], tags[start:start] = colours, [f"B-{colours[0]}", f"I-{colours[0]}"][: len(colours)]
        tokens = ["".join(chance.choice([letter, letter.upper()]) for letter in word) for word in tokens]
        rows.append({"tokens": tokens, "ner_tags": tags})
    return rows


def rewrites(count, seed=0):
    return [{"source": row["prompt"], "target": row["completion"]} for row in make_pairs(count, seed)]


def searches(count, seed=0):
    """A document has its query's words, among colours that say nothing."""
    chance = random.Random(seed)
    queries = [chance.sample(FILLERS, 3) for _ in range(count)]
    return [{"query": " ".join(each), "positive": " ".join(chance.choices(CUES, k=6) + each)} for each in queries]


def make_seq2seq_model(folder, family="t5", tokenizer=None):
    import torch
    from transformers import AutoConfig, AutoModelForSeq2SeqLM, ByT5Tokenizer

    tokenizer = tokenizer or ByT5Tokenizer(extra_ids=0)
    sizes = {"d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2} if family == "t5" else {}
    for side in () if family == "t5" else ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    ends = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    start = ends["pad_token_id" if family == "t5" else "eos_token_id"]
    config = AutoConfig.for_model(
        family, vocab_size=len(tokenizer), d_model=32, decoder_start_token_id=start, **sizes | ends
    )
    torch.manual_seed(0)
    network = AutoModelForSeq2SeqLM.from_config(config)
    if family == "t5":  # as Flan-T5, whose head differs from its embeddings though the configuration ties them
        network.lm_head.weight = torch.nn.Parameter(torch.randn_like(network.lm_head.weight))
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


LETTERS = f"{Path(__file__).with_name('rewards.py')}:letters"
_SHORT_SAMPLES = {"max_new_tokens": 4, "samples": 4, "lora_rank": 0}
_SHORT_ANSWERS = {"max_new_tokens": 4, "answer_rows": 2, "lora_rank": 0}
SAMPLES = {
    "text": Sample(labelled_texts, "tiny_model", "AutoModelForSequenceClassification", "accuracy", {}),
    "instruct": Sample(make_pairs, "tiny_lm", "AutoModelForCausalLM", "loss", _SHORT_ANSWERS),
    "preference": Sample(preferences, "tiny_lm", "AutoModelForCausalLM", "loss", _SHORT_ANSWERS),
    "grpo": Sample(
        make_pairs, "tiny_lm", "AutoModelForCausalLM", "reward", _SHORT_SAMPLES, extras=lambda _: {"rewards": LETTERS}
    ),
    "distill": Sample(
        make_pairs,
        "tiny_lm",
        "AutoModelForCausalLM",
        "kl",
        _SHORT_ANSWERS,
        extras=lambda fixture: {"teacher": fixture("tiny_teacher")},
    ),
    "tokens": Sample(
        tagged_tokens,
        "tiny_model",
        "AutoModelForTokenClassification",
        "f1",
        {"max_length": 12},
        as_served=_as_json_spans,
    ),
    "seq2seq": Sample(rewrites, "tiny_t5", "AutoModelForSeq2SeqLM", "loss", {"max_new_tokens": 4}),
    "embeddings": Sample(
        searches,
        "tiny_model",
        "AutoModel",
        "ndcg_at_10",
        {"batch_size": 16},
        "positive",
        partial(pytest.approx, abs=1e-4),
    ),
}


@contextmanager
def mlflow_registry(folder):
    """Yield its address. Tests share a folder, since making the database's tables takes seconds."""
    import mlflow

    with chdir(folder):
        yield f"sqlite:///{folder}/mlflow.db"
    mlflow.set_tracking_uri(None)
