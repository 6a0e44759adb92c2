"""Model folders as they really come: quantised, or with towers, odd settings or a tokenizer that outgrew them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    ByT5Tokenizer,
    CanineConfig,
    CanineModel,
    CanineTokenizer,
    GenerationConfig,
)

from prefect_finetune.engine.selftest.families import FAMILIES, Family
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.texts import keep_text_as_text
from prefect_finetune.errors import InputError
from prefect_finetune.planning.layout import choose_layout
from prefect_finetune.planning.memory import Demand, Machine
from prefect_finetune.report.card import model_card
from prefect_finetune.sources import kind_of_model
from prefect_finetune.spec.compute import Sharding
from prefect_finetune.spec.parameters import Recipe
from tests.support.bench import assert_same_steps, history, weights
from tests.support.intents import intents
from tests.support.kinds import labelled_texts, make_seq2seq_model, rewrites, tagged_tokens
from tests.support.language import CHATML, FACT_ROWS, make_language_model
from tests.support.samples import write_rows

IDS = torch.arange(1, 31)[None]


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def texts(bench, *rows):
    write_rows(
        file := bench.scratch() / "rows.jsonl",
        [{"text": f"{t} {n}", "label": "ab"[n % 2]} for t in rows for n in range(8)],
    )
    return bench.dataset(file, task=None)


@pytest.mark.parametrize("rank", [0, 4])
def test_a_vision_tower_is_left_as_it_is(bench, tmp_path, rank):
    base = FAMILIES["gemma-3"].save(tmp_path / "base")
    model, before = (
        bench.train(bench.conversations(FACT_ROWS), base, max_steps=2, lora_rank=rank),
        load_file(base / "model.safetensors"),
    )
    tower = {name: value for name, value in weights(model).items() if "language_model" not in name}
    torch.testing.assert_close(
        tower, {} if rank else {name: before[name] for name in before if "language_model" not in name}
    )
    assert kind_of_model(bench.source(base), bench.store, None).generates


@pytest.mark.sharded
def test_a_sharded_run_stores_the_tower_too(bench, tmp_path):
    base, dataset = FAMILIES["gemma-4"].save(tmp_path / "base"), bench.conversations(FACT_ROWS)
    model = bench.train(dataset, base, max_steps=2, ranks=2, strategy="fsdp", lr=1e-5)
    torch.testing.assert_close(
        weights(model), weights(bench.train(dataset, base, max_steps=2, lr=1e-5)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_mamba_gets_adapters_where_they_run(bench, tmp_path, quantize):
    base, dataset = Family("mamba", {"state_size": 4}).save(tmp_path / "base"), bench.conversations(FACT_ROWS)
    adapter = weights(bench.train(dataset, base, lora_rank=4, max_steps=2, quantize=quantize))
    assert {name.split(".")[-3] for name in adapter} == {"in_proj", "x_proj"}
    assert all(value.any() for value in adapter.values())
    with pytest.raises(InputError, match=r'^lora_targets: "out_proj" cannot take an adapter .* in_proj, x_proj'):
        bench.check(dataset, base, lora_rank=4, lora_targets="out_proj")


def test_a_body_of_convolutions_takes_no_adapter(bench, tmp_path):
    base = Family("squeezebert", {"embedding_size": 32}, chat=False).save(tmp_path / "base")
    with pytest.raises(InputError, match=r"no linear layers for an adapter\. Set lora_rank=0"):
        bench.check(texts(bench, "the cat"), base, lora_rank=4)


def test_the_first_deberta_is_trained_in_fp32_where_there_is_bf16(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_finetune.engine.strategy.ranks.has_bf16", lambda _: True)
    base = Family("deberta", {"pooler_hidden_size": 32}, chat=False).save(tmp_path / "base")
    dataset = texts(bench, "the cat")

    model = bench.train(dataset, base, max_steps=1, precision="auto")

    assert model.details["training"]["precision"] == "fp32"
    assert history(model) == history(bench.train(dataset, base, max_steps=1, precision="fp32"))
    assert bench.evaluate(dataset, model).details["metrics"]["validation"]["loss"] > 0
    with pytest.raises(InputError, match=r"^precision: bf16 cannot hold a number in .* Set precision=fp32\.$"):
        bench.train(dataset, base, max_steps=1, precision="bf16")


def test_dropout_reaches_the_head_of_a_decoder_that_tags(bench, tiny_lm):
    dataset = bench.of_rows(tagged_tokens(8))
    loop, _ = bench.first_step(dataset, tiny_lm, packed=False, dropout=0.3)
    assert {each.p for each in loop.model.network.modules() if isinstance(each, torch.nn.Dropout)} == {0.3}


def save_funnel_or_xlnet(family, folder, tokenizer):
    """They have names of their own for their sizes."""
    own = {"block_sizes": [1, 2, 1]} if family == "funnel" else {"n_layer": 2, "initializer_range": 0.1}
    config = AutoConfig.for_model(family, **own, d_model=32, n_head=4, d_head=8, d_inner=64)
    torch.manual_seed(0)
    AutoModelForTokenClassification.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["t5", "funnel"])
def test_a_classifier_with_a_decoder_or_with_pooling_has_a_probe(bench, tmp_path, tiny_t5, tiny_model, family):
    base = tiny_t5 if family == "t5" else save_funnel_or_xlnet(family, tmp_path / "base", tiny_model)
    dataset = bench.of_rows(intents(60), intents(12, 1))

    bench.train(dataset, base, max_steps=1)

    (note,) = bench.folder.rglob("probe-*.json")
    assert len(json.loads(note.read_text())["value"]["guesses"]["validation"]) == 12


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("convbert", {"embedding_size": 32}),
        ("fnet", {}),
        ("mobilebert", {"embedding_size": 16, "intra_bottleneck_size": 16, "pad_token_id": 263}),
        ("nystromformer", {}),
        ("funnel", None),
        ("xlnet", None),
    ],
)
def test_a_rows_output_does_not_depend_on_its_neighbours_lengths(bench, tmp_path, tiny_model, family, settings):
    if settings is None:
        base = save_funnel_or_xlnet(family, tmp_path / "base", tiny_model)
    else:
        base = Family(family, settings, chat=False).save(tmp_path / "base")
    rows = ["a red cat", "the green dog sat on the red cat", "a red dog", "the cat sat on it"]
    dataset = texts(bench, *rows)

    model = bench.train(dataset, base, max_steps=2, dropout=0)

    assert_same_steps(model, history(bench.train(dataset, base, max_steps=2, dropout=0, tokens=1))["steps"])
    network = AutoModelForSequenceClassification.from_pretrained(model.uri)
    tokenizer = AutoTokenizer.from_pretrained(model.uri)
    alone = [network(torch.tensor([tokenizer.encode(row)])).logits.softmax(1).max().item() for row in rows]
    together = bench.predict([{"text": row} for row in rows], model)
    assert [row["confidence"] for row in together] == pytest.approx(alone, abs=1e-5)


def test_canine_is_checked_and_predicts_each_row_as_alone_however_short(bench, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    base = tmp_path / "base"
    CanineModel(CanineConfig(initializer_range=0.2, **sizes)).save_pretrained(base)
    CanineTokenizer().save_pretrained(base)
    dataset = texts(bench, "a red cat")
    rows = [{"text": text} for text in ("a", "a red dog", "the green dog sat on the red cat")]

    bench.check(dataset, base)
    model = bench.train(dataset, base, max_steps=1)

    alone = [row["confidence"] for row in bench.predict(rows, model, tokens=1)]
    assert [row["confidence"] for row in bench.predict(rows, model)] == pytest.approx(alone, abs=1e-5)


def test_rwkv_answers_a_prompt_as_it_does_alone(bench, tmp_path):
    base = Family("rwkv").save(tmp_path / "base")
    model = bench.train(bench.conversations(FACT_ROWS), base, max_steps=1)
    rows = [{"prompt": text} for text in ("a", "the cat sat on the mat")]
    alone = [bench.predict([row], model, max_new_tokens=8)[0]["prediction"] for row in rows]
    assert [row["prediction"] for row in bench.predict(rows, model, max_new_tokens=8)] == alone


@pytest.mark.parametrize("sample", [labelled_texts, tagged_tokens])
def test_funnel_reads_a_row_of_one_word(bench, tmp_path, tiny_model, sample):
    base = save_funnel_or_xlnet("funnel", tmp_path / "base", tiny_model)
    model = bench.train(bench.of_rows(sample(8, 0)), base, max_steps=1)
    (row,) = bench.predict([{"text": "a"}], model)
    assert row["prediction"] is not None


def test_funnels_layers_are_found_within_its_blocks(bench, tmp_path, tiny_model):
    base = save_funnel_or_xlnet("funnel", tmp_path / "base", tiny_model)
    assert bench.check(texts(bench, "the cat"), base).shape.layers == 1 + 2 + 1


@pytest.mark.sharded
def test_layerdrop_does_not_part_the_ranks(bench, tmp_path):
    base = make_seq2seq_model(tmp_path / "base", "bart")
    edit_json(base / "config.json", encoder_layerdrop=0.5, decoder_layerdrop=0.5)
    dataset = bench.of_rows(rewrites(16))
    recipe = {"max_steps": 4, "dropout": 0}
    model = bench.train(dataset, base, ranks=2, strategy="zero2", **recipe)
    assert_same_steps(model, history(bench.train(dataset, base, **recipe))["steps"])


@pytest.mark.sharded
def test_experts_that_one_rank_never_reaches_train_under_fsdp_and_are_refused_under_zero(bench, tmp_path):
    sizes = {"d_model": 32, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 2}
    experts = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 32}
    settings = {"vocab_size": 384, "decoder_start_token_id": 0, "router_jitter_noise": 0.0}
    config = AutoConfig.for_model("switch_transformers", **sizes | experts | settings)
    torch.manual_seed(0)
    for part in (AutoModelForSeq2SeqLM.from_config(config), ByT5Tokenizer()):
        part.save_pretrained(base := tmp_path / "base")
    dataset = bench.of_rows(rewrites(4))
    recipe = {"max_steps": 2, "batch_size": 2, "dropout": 0, "tokens": 1}

    model = bench.train(dataset, base, ranks=2, strategy="fsdp", **recipe)

    assert_same_steps(model, history(bench.train(dataset, base, **recipe))["steps"])
    demand = Demand(bench.check(dataset, base), Recipe(), "fp32", False)
    with pytest.raises(InputError, match=r"experts are chosen token by token\. Set strategy=fsdp"):
        choose_layout(demand, Machine(ranks=2, on_gpus=True, bf16=True), Sharding(strategy="zero3"), 8192)


def test_mpt_names_its_longest_row_in_its_own_way(bench, tmp_path):
    base = Family("mpt", {"max_seq_len": 64, "max_position_embeddings": None}).save(tmp_path / "base")
    with pytest.raises(InputError, match="reads at most 64 tokens"):
        bench.check(bench.conversations(FACT_ROWS), base, max_length=65)


def test_a_base_that_is_already_in_4_bits_takes_an_adapter_and_merges(bench, tmp_path, tiny_lm):
    base, dataset = shutil.copytree(tiny_lm, tmp_path / "base"), bench.conversations(FACT_ROWS)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    AutoModelForCausalLM.from_pretrained(tiny_lm, quantization_config=settings, device_map="cpu").save_pretrained(base)
    with pytest.raises(InputError, match="is already quantised, so only an adapter can be trained"):
        bench.check(dataset, base)
    with pytest.raises(InputError, match="is already quantised, and its head would be too"):
        bench.check(texts(bench, "the cat"), base, lora_rank=4)
    assert bench.check(dataset, base, lora_rank=4).quantized

    model = bench.train(dataset, base, lora_rank=4, max_steps=10, lr=1e-2)

    scored, merged = bench.evaluate(dataset, model, answer_rows=0).details, bench.merge(model)
    loss = bench.evaluate(dataset, merged, answer_rows=0).details["metrics"]["validation"]["loss"]
    assert loss == pytest.approx(scored["metrics"]["validation"]["loss"], abs=1e-3)
    assert loss < scored["baseline"]["validation"]["loss"] - 0.5


def test_other_quantised_bases_are_refused_in_the_check(bench, tmp_path, tiny_lm):
    base = shutil.copytree(tiny_lm, tmp_path / "base")
    edit_json(base / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(InputError, match="is quantised with gptq, which cannot be trained here"):
        bench.check(bench.conversations(FACT_ROWS), base, lora_rank=4)


@pytest.mark.parametrize(("rank", "sharded"), [(0, False), (4, False), (0, True)])
def test_gpt_oss_in_mxfp4_is_trained_as_ordinary_weights(bench, tmp_path, monkeypatch, rank, sharded):
    monkeypatch.setattr(Strategy, "sharded", sharded)  # then the stored model is built anew
    base = FAMILIES["gpt-oss"].save(tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    edit_json(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    dataset = bench.conversations(FACT_ROWS)

    model = bench.train(dataset, base, lora_rank=rank, max_steps=5, lr=1e-2)

    scored, whole = (
        bench.evaluate(dataset, model, answer_rows=0).details,
        bench.merge(model) if rank else Path(model.uri),
    )
    assert scored["metrics"]["validation"]["loss"] < scored["baseline"]["validation"]["loss"]
    assert {tensor.dtype for tensor in load_file(whole / "model.safetensors").values()} == {torch.float32}
    assert "quantization_config" not in (whole / "config.json").read_text()
    assert not AutoModelForCausalLM.from_pretrained(whole, output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"length_penalty": 1.2, "early_stopping": True, "min_p": 0.1, "max_new_tokens": 9}, {"max_new_tokens": 9}),
        ({"temperature": 0.9, "do_sample": True, "length_penalty": 1.2}, {"temperature": 0.9, "do_sample": True}),
    ],
)
def test_generation_settings_without_effect_do_not_cost_the_model(bench, tmp_path, tiny_lm, settings, kept):
    base = shutil.copytree(tiny_lm, tmp_path / "base")
    edit_json(base / "generation_config.json", **settings)
    stored = GenerationConfig.from_pretrained(bench.train(bench.conversations(FACT_ROWS), base, max_steps=1).uri)
    assert {name: value for name, value in stored.to_diff_dict().items() if name in settings} == kept


def test_the_cards_lines_give_an_adapter_that_stops_at_the_templates_end_token(bench, tmp_path):
    base = make_language_model(tmp_path / "base", template=CHATML)
    model = bench.train(bench.conversations(FACT_ROWS), base, lora_rank=4, max_steps=1)
    pulled = shutil.copytree(model.uri, tmp_path / "pulled")
    edit_json(pulled / "adapter_config.json", base_model_name_or_path=str(base))

    exec(re.search("```python\n(.*?)```", model_card(bench.store, model), re.DOTALL)[1], names := {"PATH": pulled})

    end = AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<|end|>")
    written = names["model"].generate(IDS, max_new_tokens=5, sequence_bias=[[[end], 100.0]])
    assert written[0, 30:].tolist() == [end]


def test_a_token_without_an_embedding_is_refused_only_if_the_rows_have_it(bench, tmp_path, tiny_model):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    (tokenizer := AutoTokenizer.from_pretrained(base)).add_tokens(["parcelbox"])
    tokenizer.save_pretrained(base)
    assert bench.check(texts(bench, "the cat"), base).parameters
    with pytest.raises(InputError, match=r'has no embedding for "parcelbox".*resize_token_embeddings'):
        bench.check(texts(bench, "the parcelbox"), base)


def test_a_padding_token_without_an_embedding_gives_way_to_the_end_token(bench, tmp_path):
    base = make_language_model(tmp_path / "base", "gpt2")
    AutoTokenizer.from_pretrained(base, pad_token="[PAD]").save_pretrained(base)
    model = bench.train(texts(bench, "a", "a longer one"), base, max_steps=1)
    assert AutoTokenizer.from_pretrained(model.uri).pad_token == "</s>"


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google/bert_uncased_L-2_H-128_A-2", "google-t5/t5-small"])
def test_a_special_token_in_a_text_stays_text(name):
    keep_text_as_text(tokenizer := AutoTokenizer.from_pretrained(name))
    ids = tokenizer.encode("a <s>struck</s> [SEP] <pad> word", add_special_tokens=False)
    assert set(ids) & set(tokenizer.all_special_ids) <= {tokenizer.unk_token_id}


def test_the_stored_tokenizer_reads_text_as_training_did(bench, tiny_model):
    stored = AutoTokenizer.from_pretrained(bench.train(texts(bench, "a [SEP] cat"), tiny_model, max_steps=1).uri)
    assert stored.encode("a [SEP] cat").count(stored.sep_token_id) == 1


@pytest.mark.parametrize("family", ["bert", "deberta-v2", "t5", "mbart", "marian", "qwen2", "llama"])
def test_a_model_that_was_saved_without_its_tokenizer_is_refused(bench, tmp_path, tiny_model, family):
    base = tmp_path / "base"
    AutoConfig.for_model(family).save_pretrained(base)
    shutil.copy(tiny_model / "model.safetensors", base)
    with pytest.raises(InputError, match="Save its tokenizer beside it"):
        bench.check(texts(bench, "the cat"), base)
