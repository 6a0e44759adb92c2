"""The model families that are tested, as tiny random models with one token to a byte."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

END = "</s>"
LABELS = ["red", "green", "blue"]

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _SIZES | {"vocab_size": 264, "max_position_embeddings": 512, "initializer_range": 0.1}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = _GROUPED | {"sliding_window": 16}  # every row is longer
_MIXED = _WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA_4 = _MIXED | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA_4 |= {"global_head_dim": 16, "num_kv_shared_layers": 2}
_GEMMA_4 |= {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 8}
_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}


def byte_tokenizer(template: str | None = None) -> Any:
    """Make a tokenizer with a token for each byte. Its end token is its padding token too."""
    letters = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=END, pad_token=END)
    tokenizer.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@dataclass(frozen=True)
class Family:
    model_type: str
    settings: dict[str, Any] = field(default_factory=dict)
    chat: bool = True
    fast: bool = True
    """Whether it takes the fast path."""
    vision: dict[str, Any] | None = None

    @property
    def auto_class(self) -> Any:
        return AutoModelForCausalLM if self.chat else AutoModelForSequenceClassification

    def save(self, folder: Path) -> Path:
        settings = _TEXT | self.settings | ({} if self.chat else {"id2label": dict(enumerate(LABELS))})
        if self.vision:
            settings = {"text_config": settings, "vision_config": _SIZES | self.vision}
        torch.manual_seed(0)
        self.auto_class.from_config(AutoConfig.for_model(self.model_type, **settings)).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return folder


FAMILIES = {
    "llama-3": Family("llama", _GROUPED | {"tie_word_embeddings": True}),
    "llama-4": Family("llama4_text", _GROUPED | _EXPERTS | {"intermediate_size_mlp": 64, "no_rope_layers": [1, 0]}),
    "qwen-2": Family("qwen2", _GROUPED),
    "qwen-3": Family("qwen3", _GROUPED),
    "qwen-3-moe": Family("qwen3_moe", _GROUPED | _EXPERTS | {"moe_intermediate_size": 16}),
    "gemma-2": Family("gemma2", _MIXED, fast=False),
    "gemma-3": Family("gemma3", _MIXED, vision={"image_size": 32, "patch_size": 2}),
    "gemma-4": Family("gemma4", _GEMMA_4, vision={"num_key_value_heads": 4, "position_embedding_size": 16}),
    "mistral": Family("mistral", _WINDOWED),
    "phi-3": Family("phi3", _WINDOWED),
    "granite": Family("granite", _GROUPED | {"logits_scaling": 2.0, "attention_multiplier": 0.2}),
    "gpt-oss": Family("gpt_oss", _MIXED | _EXPERTS | {"max_position_embeddings": 131072}, fast=False),
    "falcon-h1": Family("falcon_h1", _GROUPED | _MAMBA, fast=False),
    "gpt-neox": Family("gpt_neox"),
    "bert": Family("bert", chat=False),
    "xlm-r": Family("xlm-roberta", chat=False),
    "distilbert": Family("distilbert", {"hidden_dim": 64}, chat=False),
    "deberta-v3": Family(
        "deberta-v2",
        {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
        | {"position_buckets": 16, "share_att_key": True, "norm_rel_ebd": "layer_norm", "pooler_hidden_size": 32},
        chat=False,
        fast=False,
    ),
    "mpnet": Family("mpnet", chat=False),
    "modernbert": Family("modernbert", {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}, chat=False),
}
