"""target_accuracy: the threshold keeps its claim, and every way to run a model applies it alike."""

import re
from contextlib import chdir

import httpx
import mlflow
import numpy as np
import pandas as pd
import pytest

from prefect_finetune import api as steps
from prefect_finetune.errors import InputError
from prefect_finetune.flows import export, finetune, predict
from prefect_finetune.report.card import model_card
from prefect_finetune.scores.abstention import NEVER, fewest_rows, fit_threshold
from tests.support.bench import rows_of
from tests.support.intents import RECIPE, intents, sheet
from tests.support.kinds import mlflow_registry
from tests.support.samples import write_rows


@pytest.mark.parametrize(("rows", "target", "least_coverage"), [(250, 0.95, 0.3), (2000, 0.95, 0.6), (300, 0.9, 0.6)])
def test_the_threshold_holds_as_often_as_it_claims(rows, target, least_coverage):
    """A row of confidence c is right with probability c ** 1.5, so the model is too sure of itself."""
    chance = np.random.default_rng(0)
    everyone = chance.beta(4, 0.35, 200_000)
    missed = 0
    coverages = []
    for _ in range(200):
        confidences = chance.choice(everyone, rows)
        threshold = fit_threshold(confidences, chance.random(rows) < confidences**1.5, target)
        answered = everyone[everyone >= threshold]
        missed += bool(len(answered) and (answered**1.5).mean() < target)
        coverages.append(len(answered) / len(everyone))
    assert missed <= 10
    assert np.mean(coverages) > least_coverage, "never answering would hold too"


def test_rows_that_cannot_show_the_target_give_no_answers():
    sure = np.linspace(0.5, 1, fewest_rows(0.95))
    right = np.ones(len(sure), bool)
    assert fit_threshold(sure, right, 0.95) == 0.5
    assert fit_threshold(sure[1:], right[1:], 0.95) == NEVER
    assert fit_threshold(np.ones(1000), np.arange(1000) < 900, 0.95) == NEVER, "equal confidences cannot be told apart"


@pytest.fixture
def train(here, tiny_model, tmp_path):
    def train(rows=1500, **values):
        data = sheet(tmp_path / "rows.csv", intents(rows, unclear=0.4))
        return finetune.text(data=data, model=str(tiny_model), **RECIPE | {"max_steps": 100} | values)

    return train


def test_predict_try_serve_onnx_and_mlflow_decide_alike(train, here, tmp_path, tmp_path_factory):
    result = train(target_accuracy=0.9, tag="router")
    found = result["abstention"]
    assert 0.45 < found["coverage"] < 0.75
    assert found["accuracy_interval"][0] < found["accuracy"] and found["accuracy"] >= 0.9
    assert result["metrics"]["validation"]["accuracy"] < 0.85, "the score itself counts every row"

    fresh = intents(100, 9, unclear=0.4)
    texts = [*(row["text"] for row in fresh), "", "  ", " red cat \n"]
    write_rows(tmp_path / "new.jsonl", [{"text": text} for text in texts])
    made = predict.batch(model="@router", data=str(tmp_path / "new.jsonl"), gpus=0)
    rows = rows_of(made["predictions"]["uri"], "predictions")
    wanted = [(row["prediction"], row["reason"]) for row in rows]
    assert {reason for _, reason in wanted} == {None, "low_confidence", "no_text"}
    assert all((row["confidence"] >= found["min_confidence"]) == bool(row["prediction"]) for row in rows[:100])
    everything = predict.batch(model="@router", data=str(tmp_path / "new.jsonl"), gpus=0, min_confidence=0)
    assert everything["predictions"]["unanswered"] == 2

    with steps.try_model("router", gpus=0) as model:
        assert [(row["prediction"], row["reason"]) for row in map(model, texts[-12:])] == wanted[-12:]
    with steps.serve("router", port=0, gpus=0) as url:
        served = httpx.post(f"{url}/predict", json={"rows": [{"text": text} for text in texts]}).json()["rows"]
    assert served == [pytest.approx(row, abs=1e-5) for row in rows]

    with mlflow_registry(tmp_path_factory.getbasetemp()) as uri:
        registered = mlflow.pyfunc.load_model(steps.register("router", "abstains", mlflow_uri=uri)["uri"])
        answers = registered.predict(pd.DataFrame({"text": texts})).astype(object)
    answers = answers.where(answers.notna(), None)
    assert list(zip(answers["prediction"], answers["reason"], strict=True)) == wanted

    exported = export.model(model="router", data=sheet(tmp_path / "own.csv", fresh), output=str(tmp_path / "onnx"))
    scores = exported["export"]["scores"]
    assert 90 <= scores["rows"] <= 100, "the user's own rows, less any near copies of training rows"
    assert scores["rows_changed"] == 0
    assert scores["coverage"]["export"] == scores["coverage"]["original"] < 0.8
    card = model_card(here.store, here.store.load(f"models/{result['model']['id']}"))
    names = {"TEXTS": texts}
    with chdir(tmp_path):
        exec(re.findall(r"```python\n(.*?)```", card, re.DOTALL)[-1], names)
    assert names["predictions"] == [prediction for prediction, _ in wanted]


def test_the_gate_decides_on_coverage_at_the_same_accuracy(train):
    train(max_steps=8, tag="router")
    verdict = train(target_accuracy=0.9, promote="router", promote_metric="coverage")["promotion"]
    assert verdict["metric"] == "coverage"
    assert verdict["promoted"]
    assert verdict["rival_score"] < 0.4, "it answers every row, but is held to the target"
    with pytest.raises(InputError, match="coverage needs a model that abstains"):
        train(promote="router", promote_metric="coverage")


def test_few_rows_are_cross_validated_and_too_few_are_refused(train):
    result = train(300, target_accuracy=0.9)
    assert result["metrics"]["cross_validation"]["rows"] == 300
    assert result["training"]["set_aside_rows"] is None
    assert 0 < result["abstention"]["coverage"] < 1
    with pytest.raises(InputError, match=r"showing 0.99 takes at least 408 rows .* this run has 2\d\d"):
        train(300, target_accuracy=0.99)


def test_a_model_that_can_answer_nothing_says_so_and_takes_no_tag(here, tiny_model, tmp_path):
    rows = intents(1500)
    for number, row in enumerate(rows[::4]):
        row["label"] = ["stop", "go", "wait"][number % 3]
    data = sheet(tmp_path / "noisy.csv", rows)
    result = finetune.text(data=data, model=str(tiny_model), target_accuracy=0.95, promote="router", **RECIPE)
    assert result["abstention"]["coverage"] == 0
    assert result["headline"].startswith("Misses its target accuracy")
    assert result["promotion"]["outcome"] == "rejected"
    assert "answers no row" in result["promotion"]["reason"]
