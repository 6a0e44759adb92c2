"""The best step, early stopping, schedulers, optimizers, class weights and calibration."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from prefect_finetune import keys
from prefect_finetune.engine.batches import Schedule, set_aside
from prefect_finetune.errors import InputError, Interrupted
from prefect_finetune.kinds.classify.engine.losses import class_weights
from prefect_finetune.kinds.classify.engine.scoring import fit_temperature, fit_thresholds
from prefect_finetune.kinds.classify.glue import GLUE
from prefect_finetune.spec.jobs import Progress
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.records import SET_ASIDE, EpochRecord, best_step
from tests.support.bench import assert_same_steps, history, rows_of, weights
from tests.support.language import FACT_ROWS
from tests.support.samples import CUES, FILLERS, write_rows


def dataset_of(bench, label_of, count=200, validation_label="red"):
    chance, folder = random.Random(0), bench.scratch()
    texts = [" ".join([chance.choice(CUES), *chance.choices(FILLERS, k=6)]) for _ in range(count)]
    write_rows(folder / "train.jsonl", [{"text": text, "label": label_of(text, chance)} for text in texts])
    write_rows(folder / "validation.jsonl", [{"text": f"{cue} cat", "label": validation_label} for cue in CUES])
    return bench.dataset(folder, None)


def noisy(text, chance):
    return text.split()[0] if chance.random() < 0.5 else chance.choice(CUES)


OVERFITTING = {"lr": 1e-2, "max_steps": 60, "eval_steps": 10, "scheduler": "constant", "dropout": 0, "batch_size": 30}


def interrupted(bench, job, step):
    def stop(event):
        if isinstance(event, Progress) and event.done > step:
            raise Interrupted("Stop.")

    with pytest.raises(Interrupted):
        bench.run(job, stop)


def assert_same_weights(one, other, **tolerance):
    torch.testing.assert_close(weights(one), weights(other), **tolerance or {"rtol": 0, "atol": 0})


def test_the_best_step_is_stored_and_the_reported_rows_have_no_say(bench, tiny_model):
    dataset, options = (
        dataset_of(bench, noisy),
        OVERFITTING | {"keep": "best", "keep_metric": "loss", "warmup_steps": 0},
    )
    model = bench.train(dataset, tiny_model, calibrate=False, **options)

    losses = {each["step"]: each["scores"][SET_ASIDE]["loss"] for each in history(model)["epochs"]}
    training = model.details["training"]
    assert training["kept_step"] == min(losses, key=losses.get) < training["steps"] == 60
    assert training["set_aside_rows"] == 20
    shorter = options | {"max_steps": training["kept_step"], "eval_steps": 100}
    other_rows = dataset_of(bench, noisy, validation_label="blue")
    assert_same_weights(model, bench.train(other_rows, tiny_model, calibrate=False, **shorter))
    assert not list(Path(bench.store.uri).glob("checkpoints/*/*/*"))


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [(1, "auto"), *(pytest.param(2, name, marks=pytest.mark.sharded) for name in ("fsdp", "zero2"))],
)
def test_patience_and_the_best_step_hold_across_a_resume_and_ranks(bench, tiny_model, ranks, strategy):
    options = OVERFITTING | {
        "patience": 3,
        "eval_steps": 3,
        "keep_metric": "loss",
        "class_weights": "balanced",
        "lr": 5e-3,
    }
    dataset = dataset_of(bench, noisy)
    whole = bench.train(dataset, tiny_model, **options)
    kept, steps = (whole.details["training"][name] for name in ("kept_step", "steps"))
    assert steps == kept + 9 < 60

    interrupted(bench, bench.train_job(dataset, tiny_model, checkpoint_steps=1, **options), kept + 5)
    resumed = bench.result(bench.train_job(dataset, tiny_model, ranks=ranks, strategy=strategy, **options))

    assert [resumed["training"][name] for name in ("kept_step", "steps", "resumed_from_step")] == [
        kept,
        steps,
        kept + 5,
    ]
    assert_same_weights(whole, bench.store.load(resumed["path"]), rtol=0, atol=0)


def test_a_language_model_keeps_its_best_step_too(bench, tiny_lm):
    model = bench.train(bench.conversations(FACT_ROWS * 2), tiny_lm, keep="best", max_steps=4, eval_steps=2)
    scores = [each["scores"][SET_ASIDE] for each in history(model)["epochs"]]
    assert [each["rows"] for each in scores] == [model.details["training"]["set_aside_rows"]] * 2 == [2, 2]


def test_the_reported_score_of_the_best_step_is_unbiased():
    """Eight steps of a true accuracy near 0.7 are judged on 100 rows each time."""
    chance, errors = np.random.default_rng(0), {"set aside": [], "reported": []}
    for _ in range(1000):
        truth = chance.uniform(0.68, 0.72, 8)
        scores = {name: chance.binomial(100, truth) / 100 for name in errors}
        for judged_on, found in errors.items():
            figures = [{SET_ASIDE: {"accuracy": each, "loss": 1}} for each in scores[judged_on]]
            step = best_step([EpochRecord(step=n, epoch=n, scores=each) for n, each in enumerate(figures)], "accuracy")
            found.append(scores["reported"][step] - truth[step])
    assert abs(np.mean(errors["set aside"])) < 0.004 < 0.05 < np.mean(errors["reported"])


def test_set_aside_rows_follow_their_content_and_spare_each_class():
    chance = np.random.default_rng(0)
    prints = chance.integers(400, size=1000)
    strata = np.where(prints < 5, prints + 2, prints % 2)
    chosen, order = set_aside(prints, strata, 100), chance.permutation(1000)
    assert 80 < len(chosen) < 120
    assert set(prints[chosen]) == set(prints[order][set_aside(prints[order], strata[order], 100)])
    assert not set(prints[chosen]) & set(np.delete(prints, chosen))
    assert set(np.delete(strata, chosen)) == set(strata)
    schedule = Schedule.of(Recipe(), 1000, chosen)
    assert sorted([*np.concatenate([*map(schedule.batch, range(schedule.steps_per_epoch))]), *chosen]) == [*range(1000)]


def test_the_schedulers():
    rates = {
        name: Schedule.of(Recipe(lr=1, max_steps=6, warmup_steps=2, scheduler=name), 9)
        for name in ("cosine", "constant")
    }
    assert [*map(rates["constant"].lr, range(6))] == [0.5, 1, 1, 1, 1, 1]
    assert [*map(rates["cosine"].lr, range(6))] == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "adafactor"])
def test_other_optimizers_learn_and_resume(bench, tiny_model, optimizer):
    dataset = dataset_of(bench, lambda text, _: text.split()[0])
    options = {"optimizer": optimizer, "max_steps": 30, "lr": 5e-3, "dropout": 0}
    whole = bench.train(dataset, tiny_model, **options)
    interrupted(bench, job := bench.train_job(dataset, tiny_model, checkpoint_steps=5, **options), 5)
    assert_same_weights(whole, bench.run(job))
    assert "Resuming from the checkpoint of step 5" in bench.notes
    own, adamw = (
        history(each)["steps"] for each in (whole, bench.train(dataset, tiny_model, **options | {"optimizer": None}))
    )
    assert own != adamw
    assert np.mean([step["loss"] for step in own[-5:]]) < 0.1 + np.mean([step["loss"] for step in adamw[-5:]]) < 0.9
    with pytest.raises(InputError, match="only adamw can be sharded"):
        bench.result(bench.train_job(dataset, tiny_model, offload="optimizer", **options))


@pytest.mark.sharded
@pytest.mark.parametrize("optimizer", ["adamw_8bit", "adafactor"])
def test_other_optimizers_resume_on_other_ranks(bench, tiny_lm, optimizer):
    dataset, options = bench.conversations(FACT_ROWS), {"optimizer": optimizer, "max_steps": 6, "lr": 1e-3}
    whole = bench.train(dataset, tiny_lm, **options)
    bench.result(bench.train_job(dataset, tiny_lm, ranks=2, **options).model_copy(update={"pause_at": 0.5}))
    resumed = bench.result(bench.train_job(dataset, tiny_lm, **options))
    assert resumed["training"]["resumed_from_step"] == 3
    assert_same_steps(bench.store.load(resumed["path"]), history(whole)["steps"], 1e-3)


def test_the_loss_with_class_weights_and_smoothing_is_torchs(bench, tiny_model):
    dataset = dataset_of(bench, lambda text, _: "red" if text.startswith("red") else "other", 30)
    options = {"batch_size": 30, "max_steps": 1, "lr": 1e-12, "dropout": 0, "tokens": 40}
    model = bench.train(dataset, tiny_model, class_weights="red=4", label_smoothing=0.2, **options)
    rows = rows_of(dataset.uri, "train")
    loss = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 4.0]), label_smoothing=0.2)
    expected = loss(plain_logits(model, rows), torch.tensor([row["label"] for row in rows]))
    assert history(model)["steps"][0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    labels = np.array([0] * 8 + [1] * 2)
    assert class_weights(GLUE["rte"], "balanced", labels) == pytest.approx([0.625, 2.5])
    assert class_weights(GLUE["rte"], "sqrt", labels) == pytest.approx([5 / 6, 5 / 3])


def plain_logits(model, rows):
    inputs = AutoTokenizer.from_pretrained(model.uri)([row["text"] for row in rows], padding=True, return_tensors="pt")
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(model.uri)(**inputs).logits


def test_a_temperature_undoes_overconfidence():
    torch.manual_seed(0)
    logits = torch.randn(5000, 2, dtype=torch.float64) * 2
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert fit_temperature(GLUE["rte"], 3 * logits, labels) == pytest.approx(3, rel=0.08)


def test_thresholds_give_each_label_its_best_f1():
    chances = torch.linspace(0, 1, 101)[:, None].expand(101, 3)
    labels = (chances > torch.tensor([0.205, 0.705, 0.985])).double()
    own, other, rare = fit_thresholds(chances, labels)
    assert (own, other) == pytest.approx((0.205, 0.705))
    assert rare < 0.9  # two rows are too few for a threshold of its own


def test_the_temperature_is_in_the_stored_weights(bench, tiny_model):
    dataset, options = dataset_of(bench, noisy), OVERFITTING | {"keep": "best", "eval_steps": 100}
    raw, calibrated = (bench.train(dataset, tiny_model, calibrate=each, **options) for each in (False, True))
    temperature = float(bench.notes.partition("the temperature is ")[2][:4])
    rows = rows_of(dataset.uri, "validation")
    assert temperature > 1.2
    torch.testing.assert_close(
        plain_logits(raw, rows) / temperature, plain_logits(calibrated, rows), rtol=0.01, atol=1e-4
    )


def test_stored_thresholds_decide_scores_and_predictions(bench, tiny_model):
    def labels(text, chance):
        return [text.split()[0], *(["maybe"] if text.startswith("red") and chance.random() < 0.3 else [])]

    dataset = dataset_of(bench, labels, 900, ["red"])
    model = bench.train(dataset, tiny_model, calibrate=True, lr=5e-3, max_steps=80, batch_size=32)
    thresholds = dict(
        zip(dataset.info.labels, json.loads(Path(model.uri, "config.json").read_text())["thresholds"], strict=True)
    )

    predicted = bench.predict([{"text": f"red {word} sat on the old mat"} for word in FILLERS], model)
    scored = rows_of(Path(bench.evaluate(dataset, model).uri, "predictions"), "validation")
    for row in predicted + scored:
        chances = {name: row[f"p({name})"] for name in thresholds}
        assert row["prediction"] == [name for name, p in chances.items() if p > thresholds[name]]
        right = (p if name in row["prediction"] else 1 - p for name, p in chances.items())
        assert row["confidence"] == pytest.approx(math.prod(right))
    assert all(
        any("maybe" in row["prediction"] and row["p(maybe)"] < 0.5 for row in rows) for rows in (predicted, scored)
    )


def test_spelling_out_a_default_is_the_same_work(bench, tiny_model):
    def key(**recipe):
        return keys.finetune_key("d", bench.source(tiny_model), Recipe(**recipe)).digest

    assert key() == key(scheduler="linear", optimizer="adamw", keep="last", label_smoothing=0) != key(keep="best")
    assert key(patience=2) == key(patience=2, keep="best")
    assert key(class_weights="b=1, a=2") == key(class_weights={"a": 2, "b": 1})
