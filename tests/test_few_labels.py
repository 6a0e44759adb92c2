"""The probe as a baseline and as a head's start, and cross-validation."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from prefect_finetune import api as steps
from prefect_finetune.errors import InputError
from prefect_finetune.flows import auto, finetune
from prefect_finetune.spec.folds import folds_of
from tests.support.bench import assert_same_steps, history, rows_of
from tests.support.intents import RECIPE, intents, sheet

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def mean_states(folder, texts):
    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = AutoModel.from_pretrained(folder)(**inputs)[0] * inputs["attention_mask"][:, :, None]
    return torch.nn.functional.normalize(states.sum(dim=1)).numpy()


def stock_labels(folder, texts):
    network, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.no_grad():
        logits = network(**AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")).logits
    return [network.config.id2label[each] for each in logits.argmax(dim=1).tolist()]


def test_the_probe_is_scikit_learns_and_an_untrained_model_starts_as_good(here, tiny_model, tmp_path):
    data = sheet(tmp_path / "rows.csv", intents(400))
    values = RECIPE | {"head": "probe", "max_steps": 1, "lr": 1e-9, "validation_fraction": 0.5}
    result = finetune.text(data=data, model=str(tiny_model), **values)

    train, scored = (pd.DataFrame(rows_of(result["dataset"]["uri"], split)) for split in ("train", "validation"))
    fitted = LogisticRegression(C=30).fit(mean_states(tiny_model, list(train.text)), train.label)
    expected = fitted.score(mean_states(tiny_model, list(scored.text)), scored.label)
    assert result["probe"]["validation"]["accuracy"]["score"] == pytest.approx(expected, abs=0.011)
    assert expected > 0.7
    assert result["metrics"]["validation"]["accuracy"] == pytest.approx(expected, abs=0.1)
    own = [row["prediction"] for row in rows_of(f"{result['evaluation']['uri']}/predictions", "validation")]
    assert stock_labels(result["model"]["uri"], list(scored.text)) == own


@pytest.mark.sharded
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_probes_start_and_a_threshold_are_the_same_on_two_ranks(bench, tiny_model, strategy):
    dataset = bench.of_rows(intents(300), intents(20, 1))
    recipe = {"head": "probe", "lr": 3e-5, "max_steps": 4, "dropout": 0, "target_accuracy": 0.6}
    alone = bench.train(dataset, tiny_model, **recipe)
    shared = bench.train(dataset, tiny_model, ranks=2, strategy=strategy, **recipe)
    assert_same_steps(shared, history(alone)["steps"], tolerance=2e-3)
    assert shared.as_model.min_confidence == pytest.approx(alone.as_model.min_confidence, abs=1e-3)
    texts = [row["text"] for row in intents(20, 2)]
    assert stock_labels(shared.uri, texts) == stock_labels(alone.uri, texts)


def test_folds_keep_copies_together_and_deal_each_class_out(bench):
    rows = intents(100)
    dataset = bench.of_rows(rows + rows[:30], intents(9, 1))
    folds = folds_of(Path(dataset.uri), dataset.info)
    assert list(folds[100:]) == list(folds[:30])
    for label in ("stop", "go", "wait"):
        counts = Counter(fold for fold, row in zip(folds, rows, strict=False) if row["label"] == label)
        assert max(counts.values()) - min(counts.values()) <= 1


def test_cross_validation_gives_random_labels_no_credit(here, tiny_model, tmp_path):
    chance = random.Random(0)
    rows = [row | {"label": chance.choice("ab")} for row in intents(60)]
    values = RECIPE | {"max_steps": 120, "batch_size": 32, "dropout": 0, "head": "probe", "cross_validate": True}
    result = finetune.text(data=sheet(tmp_path / "rows.csv", rows * 2), model=str(tiny_model), **values)

    trained = [row["text"] for row in rows_of(result["dataset"]["uri"], "train")]
    labels = {row["text"]: row["label"] for row in rows}
    assert stock_labels(result["model"]["uri"], trained) == [labels[text] for text in trained], "it knows them by heart"
    assert result["metrics"]["cross_validation"]["rows"] == 120
    assert result["metrics"]["cross_validation"]["accuracy"] < 0.7
    for rival in ("tfidf", "probe"):
        assert result[rival]["cross_validation"]["accuracy"]["score"] < 0.7
    low, high = result["intervals"]["cross_validation"]["accuracy"]
    assert high - low > 0.22, "copies are one piece of evidence"


def test_the_gate_decides_on_the_folds_and_a_repeat_trains_nothing(here, tiny_model, tmp_path):
    def run(rows, **values):
        return finetune.text(data=sheet(tmp_path / "rows.csv", rows), model=str(tiny_model), **RECIPE | values)

    rows = intents(120)
    run(rows[:40], max_steps=2, tag="router")
    plain = run(rows)
    plan = steps.plan("text", data=str(tmp_path / "rows.csv"), model=str(tiny_model), cross_validate=True, **RECIPE)
    assert plan["offers"], "the folds need a machine, though the model and its scores are stored"
    result = run(rows, cross_validate=True, promote="router")

    assert result["model"] == plain["model"] | {"cached": True}
    verdict = result["promotion"]
    assert verdict["promoted"]
    assert verdict["split"] == "cross_validation"
    assert verdict["rows_left_out"] >= 30, "those that the current model has learned"
    assert verdict["rows"] == 120 - verdict["rows_left_out"]
    assert run(rows, cross_validate=True, promote="router")["attempts"] == []
    assert len(here.store.backend.folders("models", "")) == 2, "no fold's model is kept"
    assert [list(each["metrics"]) for each in steps.show("router")["scores"]] == [["validation"], ["cross_validation"]]
    dated = [row | {"day": day} for day, row in enumerate(rows)]
    with pytest.raises(InputError, match="a fold would learn from later rows"):
        run(dated, cross_validate=True, time_column="day")


def test_on_real_intents_auto_starts_from_the_probe_which_finds_planted_errors(here, real_data, tmp_path):
    rows = pd.read_json(real_data / "intents/snips_train_2100.jsonl", lines=True)[["text", "intent"]]
    few = rows.groupby("intent").head(16).reset_index(drop=True)
    planted = few.index[::14]
    names = sorted(set(few.intent))
    few.loc[planted, "intent"] = [names[(names.index(name) + 3) % 7] for name in few.intent[planted]]
    values = {"data": sheet(tmp_path / "few.csv", few), "model": MINILM, "gpus": 0}

    assert steps.plan("auto", **values)["cached"].keys() >= {"fold 1", "fold 5"}
    result = auto.auto(**values, validation_data=sheet(tmp_path / "scored.csv", rows[-200:]))

    chosen = {each["name"]: each["value"] for each in result["choices"]}
    assert chosen["head"] == "probe"
    assert "cross_validate" not in chosen, "the user has chosen the rows to score on"
    assert result["metrics"]["validation"]["accuracy"] > 0.85
    suspects = [each["position"] for each in result["suspect_rows"] if each["disputed_by"] == "the probe"]
    assert np.isin(planted, suspects).sum() >= 7
