"""The number of processes changes the speed, and nothing else."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from prefect_finetune.engine.batches import Schedule, split_batch
from prefect_finetune.errors import InputError, NonFiniteLoss
from prefect_finetune.planning.layout import choose_precision
from prefect_finetune.spec.parameters import Recipe
from tests.support.bench import history, rows_of, weights
from tests.support.samples import make_data, make_model

# 33 rows in batches of 8: each epoch ends with one row, so some ranks have nothing to do.
RECIPE = {"epochs": 2, "batch_size": 8, "lr": 1e-3, "warmup_steps": 3, "dropout": 0, "max_grad_norm": 1.0}


def plain_training(folder, rows):
    """The textbook loop: whole batches, one process, the model's own loss."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(42)
    model = AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=2, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    ).train()
    plain = [p for name, p in model.named_parameters() if "bias" in name or "LayerNorm" in name]
    decayed = [p for p in model.parameters() if all(p is not other for other in plain)]
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": plain, "weight_decay": 0}], weight_decay=0.01)
    rates = iter(1e-3 * share for share in [1 / 3, 2 / 3, 1, 1, 6 / 7, 5 / 7, 4 / 7, 3 / 7, 2 / 7, 1 / 7])
    records = []
    for epoch in range(2):
        order = np.random.RandomState([42, epoch]).permutation(len(rows))
        for start in range(0, len(rows), 8):
            batch = [rows[index] for index in order[start : start + 8]]
            texts = [[row[name] for row in batch] for name in ("sentence1", "sentence2")]
            inputs = tokenizer(*texts, padding=True, return_tensors="pt")
            loss = model(**inputs, labels=torch.tensor([row["label"] for row in batch])).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            records.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": next(rates)})
            for group in optimizer.param_groups:
                group["lr"] = records[-1]["lr"]
            optimizer.step()
            optimizer.zero_grad()
    return records, model.state_dict()


@pytest.mark.parametrize(("ranks", "tokens"), [(1, 8192), (1, 40), (2, 8192), (3, 40)])
def test_any_layout_matches_plain_full_batch_training(bench, tmp_path, tiny_model, ranks, tokens):
    dataset = bench.dataset(make_data(tmp_path / "data", train=33))
    expected, expected_weights = plain_training(tiny_model, rows_of(dataset.uri, "train"))

    model = bench.train(dataset, tiny_model, ranks=ranks, tokens=tokens, **RECIPE)

    steps = history(model)["steps"]
    assert max(record["grad_norm"] for record in expected) > 1, "clipping must come into play"
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in steps] == pytest.approx([record[name] for record in expected], abs=1e-4)
    assert [step["lr"] for step in steps] == pytest.approx([record["lr"] for record in expected], rel=1e-9)
    torch.testing.assert_close(weights(model)["classifier.weight"], expected_weights["classifier.weight"])
    assert [epoch["scores"]["validation"]["rows"] for epoch in history(model)["epochs"]] == [7, 7]
    training = model.details["training"]
    assert training["world_size"] == ranks
    assert training["device"] == "cpu"
    assert training["strategy"] == ("ddp" if ranks > 1 else "single")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_learns_in_each_precision(bench, tmp_path, tiny_model, precision):
    dataset = bench.dataset(make_data(tmp_path / "data", train=64, validation=30))
    model = bench.train(dataset, tiny_model, precision=precision, epochs=8, lr=3e-3)
    scores = bench.evaluate(dataset, model).details
    assert scores["metrics"]["validation"]["accuracy"] == 1
    assert scores["baseline"]["validation"]["accuracy"] < 0.7
    assert {tensor.dtype for tensor in weights(model).values()} == {torch.float32}


@pytest.mark.parametrize(
    ("device", "bf16", "expected"),
    [("cuda", True, "bf16"), ("cuda", False, "fp16"), ("cpu", True, "bf16"), ("cpu", False, "fp32")],
)
def test_automatic_precision(device, bf16, expected):
    assert choose_precision("auto", device, bf16) == expected


@pytest.mark.parametrize(("asked", "device"), [("fp16", "cpu"), ("bf16", "cuda")])
def test_a_precision_that_the_device_lacks_is_refused(asked, device):
    with pytest.raises(InputError, match=r"^precision:"):
        choose_precision(asked, device, bf16=False)


def test_a_job_that_finds_too_few_gpus_does_not_use_the_cpu(bench, data, tiny_model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="asks for 1 and torch sees 0"):
        bench.train(bench.dataset(data), tiny_model, device="cuda")


def test_divergence_stops_early_and_stores_no_model(bench, data, tiny_model):
    with pytest.raises(NonFiniteLoss, match=r"at step [3-6], so no model was stored. Lower lr"):
        bench.train(bench.dataset(data), tiny_model, lr=1e30, max_steps=1000, warmup_steps=0)
    assert bench.store.backend.folders("models") == []


def test_an_existing_head_is_trained_by_label_name(bench, tmp_path, data):
    dataset = bench.dataset(data)
    swapped = make_model(tmp_path / "swapped", ["Equivalent", "not equivalent"])
    before = bench.evaluate(dataset, swapped)

    model = bench.train(dataset, swapped, lr=1e-9, max_steps=1)

    config = json.loads(Path(model.uri, "config.json").read_text())
    assert config["id2label"] == {"0": "equivalent", "1": "not_equivalent"}
    loss = bench.evaluate(dataset, model).details["metrics"]["validation"]["loss"]
    assert loss == pytest.approx(before.details["metrics"]["validation"]["loss"], abs=1e-5)


def test_a_head_with_other_labels_is_replaced_even_if_its_size_fits(bench, tmp_path, data):
    from safetensors.torch import load_file

    other = make_model(tmp_path / "other", ["negative", "positive"])
    model = bench.train(bench.dataset(data), other, lr=1e-9, max_steps=1)
    old = load_file(other / "model.safetensors")
    assert not torch.allclose(weights(model)["classifier.weight"], old["classifier.weight"], atol=1e-3)
    torch.testing.assert_close(weights(model)["bert.pooler.dense.weight"], old["bert.pooler.dense.weight"])
    assert "gets a new head" in bench.notes


def test_each_epoch_sees_every_row_once_in_a_new_order():
    schedule = Schedule.of(Recipe(batch_size=8, epochs=2), rows=35)
    epochs = [np.concatenate([schedule.batch(step) for step in steps]).tolist() for steps in (range(5), range(5, 10))]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(35))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(("recipe", "steps"), [({"epochs": 0.5}, 3), ({"epochs": 2.2}, 11), ({"max_steps": 7}, 7)])
def test_the_number_of_steps(recipe, steps):
    assert Schedule.of(Recipe(batch_size=8, **recipe), rows=35).steps == steps


@pytest.mark.parametrize("seed", range(20))
def test_dealing_keeps_every_row_the_budget_and_the_balance(seed):
    chance = np.random.RandomState(seed)
    lengths, ranks, budget = chance.randint(1, 130, 200), chance.randint(1, 9), chance.randint(50, 900)
    rows = chance.permutation(200)[: chance.randint(1, 65)]

    shares = split_batch(rows, lengths, ranks, budget)

    batches = [batch for share in shares for batch in share]
    assert sorted(np.concatenate(batches)) == sorted(rows)
    assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= budget for batch in batches)
    loads = [math.fsum(lengths[batch].sum() for batch in share) for share in shares]
    assert max(loads) - min(loads) <= lengths[rows].max()
