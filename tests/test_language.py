"""Training and scoring a language model: every answer token counts once, however rows are batched."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefect_finetune.engine.batches import split_batch
from prefect_finetune.engine.fast import loss as fused
from prefect_finetune.engine.fast.attention import use_packed_attention
from prefect_finetune.errors import InputError, Interrupted
from prefect_finetune.kinds.chat.engine import packing
from prefect_finetune.scores.overlap import rouge_l
from prefect_finetune.spec.jobs import Progress
from prefect_finetune.store.checkpoints import Checkpoints
from tests.support.bench import assert_same_steps, history, rows_of, weights
from tests.support.language import (
    CHATML,
    FACT_ROWS,
    FACTS,
    make_language_model,
    make_pairs,
    plain_training,
    summed_loss,
)

# max_length cuts these to answers of 1, 2, 40 and 80 tokens.
UNEVEN = [{"prompt": "q" * (80 - size + 1), "completion": "abcdefgh" * 12} for size in (1, 2, 40, 80)]
TEMPLATE_TOKENS = len("### User:\n\n### Assistant:\n")


@pytest.mark.parametrize(
    ("ranks", "tokens"), [(1, 8192), (1, 110), (2, 8192)], ids=["one micro-batch", "four", "two ranks"]
)
def test_uneven_answers_give_the_same_gradients_in_any_layout(bench, tiny_lm, ranks, tokens):
    tokenizer, network = AutoTokenizer.from_pretrained(tiny_lm), AutoModelForCausalLM.from_pretrained(tiny_lm)
    length, total = TEMPLATE_TOKENS + 81, 0
    for row, size in zip(UNEVEN, (1, 2, 40, 80), strict=True):
        ids = torch.tensor([tokenizer(f"### User:\n{row['prompt']}\n### Assistant:\n{row['completion']}").input_ids])
        labels = ids[:, :length].masked_fill(torch.arange(length) < length - size, -100)
        total += network(input_ids=ids[:, :length], labels=labels).loss * size / 123
    total.backward()
    recipe = {"max_steps": 10_000, "max_length": length, "max_grad_norm": 0, "lr": 1e-30}
    job = bench.train_job(bench.conversations(UNEVEN), tiny_lm, ranks, tokens, checkpoint_steps=1, **recipe)

    def stop(event):
        if isinstance(event, Progress) and event.done > 1:
            raise Interrupted("A checkpoint is all that is wanted.")

    with pytest.raises(Interrupted):
        bench.run(job, stop)

    Checkpoints(bench.store, job.key).fetch_newest(saved := bench.scratch(), print)
    position = json.loads((saved / "position.json").read_text())
    parts = [each for file in sorted(saved.glob("*.safetensors")) for each in load_file(file).items()]
    assert position["steps"][0]["loss"] == pytest.approx(total.item(), abs=1e-5)
    # The weights stand still, so AdamW's running mean is that of one gradient, repeated.
    share = 1 - 0.9 ** len(position["steps"])
    for name, parameter in network.named_parameters():
        mean = torch.cat([values for key, values in parts if key.startswith(f"{name}:exp_avg:")])
        torch.testing.assert_close(mean / share, parameter.grad.flatten(), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "gpt2"])
def test_a_packed_row_does_not_see_its_neighbour(tmp_path, kind):
    network = AutoModelForCausalLM.from_pretrained(make_language_model(tmp_path, kind))
    first, other, second = np.random.RandomState(1).randint(250, size=(3, 20))
    alone = network(input_ids=torch.tensor(second[None])).logits[0]
    leaking = network(input_ids=torch.tensor(np.concatenate([first, second])[None])).logits[0, 20:]
    use_packed_attention(network)

    one, another = (packing.packed_logits(network, [row, second], torch.arange(20, 40)) for row in (first, other))

    assert torch.equal(one, another)
    torch.testing.assert_close(one, alone)
    assert not torch.allclose(leaking, alone, atol=0.01)


@pytest.mark.parametrize(
    ("kind", "changes", "recipe", "obstacle"),
    [
        ("llama", {}, {}, None),
        ("llama", {}, {"gradient_checkpointing": True}, None),
        ("gpt_neox", {}, {}, None),
        ("mistral", {"sliding_window": 16}, {}, None),
        ("bloom", {}, {}, "its attention cannot be replaced"),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}, {}, "packed rows changed"),
    ],
)
def test_training_matches_the_textbook_loop(bench, tmp_path, kind, changes, recipe, obstacle):
    folder, rows = make_language_model(tmp_path / kind, kind, **changes), make_pairs(10)
    expected, _ = plain_training(folder, rows, steps=4, batch_size=4, lr=1e-3)

    model = bench.train(bench.conversations(rows), folder, tokens=120, max_steps=4, batch_size=4, **recipe)

    assert_same_steps(model, expected)
    assert model.details["training"]["padding_free"] == (obstacle is None)
    assert model.details["training"]["gradient_checkpointing"] == bool(recipe)
    assert obstacle is None or f"padded batches, which are slower, because {obstacle}" in bench.notes


def plain_answer(folder, prompt):
    tokenizer, network = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    return tokenizer.decode(network.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :])


def test_an_overfitted_model_answers_and_stops_in_plain_transformers(taught):
    _, model = taught
    assert {prompt: plain_answer(model.uri, prompt) for prompt in FACTS} == {p: f"{a}</s>" for p, a in FACTS.items()}


def test_it_stops_at_the_end_token_of_the_models_own_template(bench, tmp_path):
    folder = make_language_model(tmp_path / "chat", template=CHATML)
    model = bench.train(bench.conversations(FACT_ROWS), folder, max_steps=80, lr=5e-3)
    assert plain_answer(model.uri, "owl") == "hoots at night<|end|>"
    assert "plain one" not in bench.notes


def test_scores_are_weighted_by_token_and_stand_beside_the_base_models(taught, tiny_lm):
    bench, model = taught
    rows = [*FACT_ROWS[:3], {"prompt": "cow", "completion": "eats grass all day long"}]

    scored = bench.evaluate(bench.conversations(FACT_ROWS, rows), model, max_new_tokens=20)

    for name, folder in (("metrics", model.uri), ("baseline", tiny_lm)):
        network, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        losses, counts = zip(*(summed_loss(network, tokenizer, row) for row in rows), strict=True)
        figures, loss = scored.details[name]["validation"], sum(losses).item() / sum(counts)
        assert figures["rows"] == 4
        assert figures["tokens"] == sum(counts)
        assert figures["answered_rows"] == 4
        assert (figures["loss"], figures["perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-5)
        kept = rows_of(Path(scored.uri, name.replace("metrics", "predictions")), "validation")
        assert [row["loss"] * row["tokens"] for row in kept] == pytest.approx([x.item() for x in losses], abs=1e-3)
    assert scored.details["metrics"]["validation"]["rouge_l"] == 0.75
    assert figures["rouge_l"] == 0
    answers = json.loads(Path(scored.uri, "answers.json").read_text())["validation"]
    assert [each["answer"] for each in answers] == ["purrs", "barks loudly", "moos", "moos"]
    assert answers[3]["reference"] == "eats grass all day long"
    assert answers[0]["base_answer"] not in (None, "purrs")


def test_scoring_holds_a_bounded_number_of_rows(taught, monkeypatch):
    bench, model = taught
    dataset = bench.conversations(FACT_ROWS, make_pairs(30))
    whole = bench.evaluate(dataset, model, answer_rows=3, max_new_tokens=2).details["metrics"]["validation"]
    monkeypatch.setattr("prefect_finetune.kinds.chat.engine.objective._WINDOW_ROWS", 7)
    assert bench.evaluate(dataset, model, answer_rows=3, max_new_tokens=2).details["metrics"]["validation"] == (
        pytest.approx(whole)
    )
    assert whole["rows"] == 30
    assert whole["answered_rows"] == 3


def test_rows_whose_answer_is_cut_off_are_counted_and_left_out(bench, tiny_lm):
    rows = [*FACT_ROWS, {"prompt": "long " * 20, "completion": "never seen"}]
    dataset = bench.conversations(rows)

    workload = bench.check(dataset, tiny_lm, max_length=40)
    model = bench.train(dataset, tiny_lm, max_length=40, epochs=1)

    assert workload.left_out["train"] == 1
    assert workload.cut["train"] == 3
    assert model.details["training"]["steps"] == 1
    with pytest.raises(InputError, match="no room for an answer in any of the 9 rows of train"):
        bench.check(dataset, tiny_lm, max_length=20)


def test_logits_stay_in_16_bits_on_their_way_to_the_loss(bench, tiny_lm, monkeypatch):
    seen = []
    losses_of = fused._losses_leaving_slopes

    def watched(logits, truth, needs_slopes=True):
        seen.append((needs_slopes, logits.dtype))
        return losses_of(logits, truth, needs_slopes)

    monkeypatch.setattr(fused, "_losses_leaving_slopes", watched)
    bench.train(bench.conversations(FACT_ROWS), tiny_lm, precision="bf16", max_steps=1)
    assert {dtype for training, dtype in seen if training} == {torch.bfloat16}


def test_an_encoder_is_refused(bench, tiny_model):
    with pytest.raises(InputError, match="is a bert model, not a causal language model"):
        bench.check(bench.conversations(FACT_ROWS), tiny_model)


def test_it_learns_in_16_bits(bench, tiny_lm):
    model = bench.train(bench.conversations(FACT_ROWS), tiny_lm, precision="bf16", max_steps=30, lr=5e-3)
    assert history(model)["steps"][-1]["loss"] < history(model)["steps"][0]["loss"] / 3
    assert model.details["training"]["padding_free"]
    assert {tensor.dtype for tensor in weights(model).values()} == {torch.float32}


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("police kill the gunman", "Police killed the gunman.", 3 / 4),
        ("the gunman kill police", "police killed the gunman", 2 / 4),
        ("a b", "a x y b", 2 / 3),
        ("布洛芬止痛", "布洛芬可以止痛", 10 / 12),
        ("Ёж спит", "ёж ест", 1 / 2),
        ("", "something", 0),
    ],
)
def test_rouge_l(answer, reference, expected):
    assert rouge_l(answer, reference) == pytest.approx(expected)


def test_packed_micro_batches_are_filled_by_real_tokens():
    (share,) = split_batch(np.arange(5), np.array([60, 10, 20, 10, 30]), 1, 90, padded=False)
    assert [batch.tolist() for batch in share] == [[0, 4], [2, 1, 3]]


@pytest.mark.parametrize("rank", [0, 4])
def test_a_model_that_bf16_does_not_suit_is_named_and_auto_trains_it_in_fp32(
    taught, bench, tmp_path, rank, monkeypatch
):
    """The same amount on every logit changes nothing in fp32, and leaves bf16 no digits to tell them apart."""
    sound = Path(taught[1].uri)
    shifted = shutil.copytree(sound, tmp_path / "shifted", ignore=shutil.ignore_patterns("manifest.json"))
    network = AutoModelForCausalLM.from_pretrained(sound)
    network.config.tie_word_embeddings = False
    network.lm_head.weight = torch.nn.Parameter(
        network.lm_head.weight + 3000 * torch.eye(network.config.hidden_size)[0]
    )
    network.save_pretrained(shifted)
    dataset = bench.conversations(FACT_ROWS)

    bench.train(dataset, sound, max_steps=1, precision="bf16", lora_rank=rank)
    assert "changes this model's loss" not in bench.notes
    bench.train(dataset, shifted, max_steps=1, precision="bf16", lora_rank=rank)
    assert re.search(r"precision: bf16 changes this model's loss on the first rows from 0\.\d\d to [1-9]", bench.notes)

    monkeypatch.setattr("prefect_finetune.engine.strategy.ranks.has_bf16", lambda _: True)
    models = [bench.train(dataset, each, max_steps=2, precision="auto", lora_rank=rank) for each in (sound, shifted)]
    assert [each.details["training"]["precision"] for each in models] == ["bf16", "fp32"]
    assert history(models[1]) == history(bench.train(dataset, shifted, max_steps=2, lora_rank=rank))
