"""Merging an adapter a tensor at a time gives what peft gives with the whole model in fp32."""

import json
import weakref

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from prefect_finetune.engine import merge, quantization
from prefect_finetune.engine.selftest.families import FAMILIES
from tests.support.kinds import rewrites
from tests.support.language import FACT_ROWS, make_language_model

IDS = torch.arange(1, 31)[None]


def in_bf16(folder):
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("family", ["llama-3", "qwen-3-moe", "gemma-3", "gpt-neox", "falcon-h1"])
def test_many_small_files_hold_what_peft_and_transformers_would_write(bench, tmp_path, monkeypatch, family):
    """These tie their head, join their experts as they load, and rename their weights."""
    base = in_bf16(FAMILIES[family].save(tmp_path / "base"))
    model = bench.train(bench.conversations(FACT_ROWS), base, lora_rank=4, max_steps=2, lr=1e-2)
    whole = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), model.uri)
    (whole := whole.merge_and_unload()).save_pretrained(tmp_path / "whole")
    monkeypatch.setattr(merge, "_FILE_BYTES", 1000)

    folder = bench.merge(model)

    assert len(list(folder.glob("*.safetensors"))) > 2
    torch.testing.assert_close(stored_tensors(folder), stored_tensors(tmp_path / "whole"), atol=1e-6, rtol=0)
    assert json.loads((folder / "config.json").read_text()) == json.loads((tmp_path / "whole/config.json").read_text())
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(IDS).logits, whole(IDS).logits)


def test_the_base_is_never_widened_and_only_one_files_tensors_are_held(bench, tmp_path, monkeypatch):
    base = in_bf16(make_language_model(tmp_path / "base"))
    model = bench.train(bench.conversations(FACT_ROWS), base, lora_rank=4, max_steps=1)
    tensor, alive, most, types = merge._Merger.tensor, weakref.WeakValueDictionary(), [], set()

    def watched(merger, name, dtype):
        alive[name] = made = tensor(merger, name, dtype)
        most.append(sum(each.nbytes for each in alive.values()))
        types.update(each.dtype for each in merger.network.parameters())
        return made

    monkeypatch.setattr(merge._Merger, "tensor", watched)
    monkeypatch.setattr(merge, "_FILE_BYTES", 1000)
    files = list(bench.merge(model).glob("*.safetensors"))

    assert types == {torch.bfloat16}
    assert max(most) < max(file.stat().st_size for file in files) < sum(file.stat().st_size for file in files) / 2


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("comes_quantised", [False, True])
def test_an_adapter_of_4_bit_weights_is_added_to_those(bench, tmp_path, kind, comes_quantised):
    base = make_language_model(tmp_path / "base", kind)
    settings = quantization.nf4(AutoModelForCausalLM.from_pretrained(base), torch.float32)
    quantised = AutoModelForCausalLM.from_pretrained(base, quantization_config=settings, device_map="cpu")
    if comes_quantised:
        quantised.save_pretrained(base)
    for layer in quantised.modules():
        layer.support_avx512bf16_for_cpu = False  # whose products are in bf16
    recipe = {"lora_rank": 4, "max_steps": 4, "lr": 1e-2, "quantize": "none" if comes_quantised else "nf4"}
    model = bench.train(bench.conversations(FACT_ROWS), base, **recipe)

    merged = AutoModelForCausalLM.from_pretrained(bench.merge(model))

    expected = PeftModel.from_pretrained(quantised, model.uri)(IDS).logits
    torch.testing.assert_close(merged(IDS).logits, expected, atol=1e-3, rtol=0)


def test_a_head_that_differs_from_the_embeddings_is_kept(bench, tiny_t5):
    adapter = bench.train(bench.of_rows(rewrites(8, 0)), tiny_t5, lora_rank=2, max_steps=1)

    merged, base = map(AutoModelForSeq2SeqLM.from_pretrained, (bench.merge(adapter), tiny_t5))

    assert not torch.equal(base.lm_head.weight, base.shared.weight)
    assert torch.equal(merged.lm_head.weight, base.lm_head.weight)
