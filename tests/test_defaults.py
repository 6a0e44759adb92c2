"""What the defaults make of data that could flatter a model, with a real pretrained one."""

import random
from pathlib import Path
from unittest.mock import ANY

import pandas as pd
import pytest
from prefect import flow

from prefect_finetune import api as steps
from prefect_finetune.client.inspection import summarise
from prefect_finetune.client.transfer import Merging, pull
from prefect_finetune.coordinator.form_flow import run_as_flow
from prefect_finetune.errors import Diverged, InputError
from prefect_finetune.flows import auto, evaluate, finetune, predict, sweep
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.store.tags import read_tag
from tests.support.bench import rows_of, run_here
from tests.support.kinds import SAMPLES
from tests.support.language import make_language_model
from tests.support.made_up import VARIATIONS, at_random, on_topics, save_csv, sentence, short
from tests.support.samples import write_rows
from tests.support.servers import artifacts

BERT = "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture
def text(here, tmp_path):
    """Runs `finetune/text` on rows."""

    def text(rows, header=("text", "label"), **values):
        return finetune.text(
            **{"data": save_csv(tmp_path / "rows.csv", rows, header), "model": BERT, "gpus": 0} | values
        )

    return text


def test_near_copies_with_random_labels_score_at_chance_and_take_no_tag(text):
    chance = random.Random(0)
    names = ("copy", "reply", "punctuation", "id")
    rows = [(VARIATIONS[name](each, chance), label) for each, label in at_random(100) for name in names]
    result = text(rows, lr=1e-3, epochs=8, promote="live", validation_fraction=0.3)
    assert result["metrics"]["validation"]["accuracy"] < 0.5
    assert result["promotion"]["outcome"] == "rejected"


def test_trained_rows_count_in_no_score_and_every_output_says_so(text, api, tmp_path):
    train = at_random(200)
    validation = save_csv(tmp_path / "validation.csv", train[:60] + at_random(40, 1))
    results = [text(train, validation_data=validation, lr=1e-3, epochs=15, tag="first") for _ in range(2)]

    said = "60 rows of validation"
    for result, cached in zip(results, (False, True), strict=True):
        figures = result["metrics"]["validation"]
        assert result["model"]["cached"] == cached
        assert figures["rows"] == 40
        assert figures["accuracy"] < 0.45
        assert result["rows_left_out"] == {"validation": 60}
        assert said in result["findings"]["trained rows"]
        assert "60 trained rows left out" in result["headline"]
        pages = [Path(result["report"]), Path(result["model"]["uri"], "README.md")]
        assert all(said in each for each in [artifacts(api, result)["summary"], *map(Path.read_text, pages)])

    # Its descendant is not scored on them either, though another file holds them out.
    later = text(sorted(train + at_random(300, 2)), model="@first", epochs=1, validation_fraction=0.3)
    scored = {row["text"] for row in rows_of(later["dataset"]["uri"], "validation")}
    assert scored & {each for each, _ in train} == set()
    assert later["rows_left_out"]["validation"] > 40
    with pytest.raises(InputError, match="each of the 200 rows of validation is a training row"):
        evaluate.model(model=f"@{later['model']['id']}", data=save_csv(tmp_path / "old.csv", train), gpus=0)

    @flow
    def own():
        return steps.evaluate("@first", steps.download(validation, for_training=False), steps.Compute(gpus=0))

    found = own()
    assert found.metrics["validation"]["rows"] == 40
    assert found.rows_left_out == {"validation": 60}
    assert said in found.findings["trained rows"]


def orders(count, seed):
    chance = random.Random(seed)
    for _ in range(count):
        is_odd = chance.random() < 0.15
        label = "fraud" if is_odd and chance.random() < 0.25 else "ok"
        yield f"{'urgent cash' if is_odd else 'usual order'} for a {short(chance)}", label


def test_a_model_that_never_says_the_rare_class_takes_no_tag(text, here, tmp_path):
    values = {"validation_data": save_csv(tmp_path / "validation.csv", orders(600, 1))}
    holder = text(orders(800, 0), **values, lr=5e-4, epochs=2, class_weights="balanced", tag="live")
    lazy = text(orders(800, 0), **values, lr=1e-4, max_steps=20, promote="live")

    figures, verdict = lazy["metrics"]["validation"], lazy["promotion"]
    assert figures["accuracy"] > holder["metrics"]["validation"]["accuracy"]
    assert figures["f1"] == 0
    assert verdict["metric"] == "macro_f1"
    assert verdict["outcome"] == "rejected"
    assert "No better than a constant" in lazy["warnings"]
    by_accuracy = text(orders(800, 0), **values, lr=1e-4, max_steps=20, promote="live", promote_metric="accuracy")
    assert "cannot tell it from always giving the most common label" in by_accuracy["promotion"]["reason"]
    assert read_tag(here.store, "live").artifact == f"models/{holder['model']['id']}"


def test_the_defaults_learn_and_neither_a_weak_nor_a_diverged_model_takes_the_tag(text, here):
    rows = on_topics(600)
    weak = text(rows, lr=4e-5, epochs=2, promote="live")
    assert 0.4 < weak["metrics"]["validation"]["accuracy"] < 0.9
    assert "it is worse than TF-IDF" in weak["promotion"]["reason"]

    usual = text(rows, promote="live")
    assert usual["metrics"]["validation"]["accuracy"] > 0.95
    assert usual["promotion"]["outcome"] == "promoted"
    with pytest.raises(Diverged, match="Training diverged: the loss rose"):
        text(rows, lr=1, epochs=1, tag="live")
    assert read_tag(here.store, "live").artifact == f"models/{usual['model']['id']}"


def test_a_regression_is_decided_on_its_error(text):
    chance, prices = random.Random(0), {"cheap": 10, "plain": 50, "luxury": 200}
    rows = [
        (f"a {kind} {short(chance)}", prices[kind] + chance.random()) for kind in chance.choices(list(prices), k=500)
    ]
    result = text(rows, ("text", "price"), lr=4e-5, epochs=3, promote="live")
    verdict = result["promotion"]
    assert result["metrics"]["validation"]["pearson"] > 0.6
    assert verdict["metric"] == "rmse"
    assert verdict["outcome"] == "rejected"
    assert "worse than TF-IDF" in verdict["reason"]


def test_long_texts_are_read_whole_and_a_prediction_marks_those_that_are_not(text, tmp_path):
    chance, endings = random.Random(0), {"refund": "give me my money back", "praise": "thank you so much"}

    def letter(label, length=11):
        return ". ".join([*(sentence(chance) for _ in range(length)), endings[label]])

    result = text(
        [(letter(label), label) for label in chance.choices(list(endings), k=160)], lr=1e-3, epochs=8, tag="it"
    )
    assert result["metrics"]["validation"]["accuracy"] == 1
    assert "length" not in result["findings"]

    data = save_csv(tmp_path / "new.csv", [(letter("refund"),), (letter("refund", 40),)], ["text"])
    made = predict.batch(model="@it", data=data, output=str(tmp_path / "out.csv"), gpus=0)
    assert list(pd.read_csv(tmp_path / "out.csv").cut) == [False, True]
    assert made["predictions"]["cut"] == 1


def test_a_prediction_reads_the_column_that_was_trained_on_and_replaces_only_its_own_output(text, tmp_path):
    chance = random.Random(0)
    rows = [(subject, sentence(chance), label) for subject, label in on_topics(300)]
    text(rows, ("subject", "text", "label"), text_columns="subject", lr=1e-3, epochs=4, tag="it")
    values = {
        "model": "@it",
        "data": str(tmp_path / "rows.csv"),
        "gpus": 0,
        "output": str(output := tmp_path / "out.csv"),
    }

    for _ in range(2):
        predict.batch(**values)
    found = pd.read_csv(output)
    assert (found.label == found.prediction).mean() > 0.95

    for content in (output.read_text() + "a row that a person has added\n", "text,label\nmy own,work\n"):
        output.write_text(content)
        with pytest.raises(InputError, match="is not as an earlier run left it"):
            predict.batch(**values)
        assert output.read_text() == content
    predict.batch(**values, overwrite=True)
    assert len(pd.read_csv(output)) == 300


@pytest.mark.parametrize("kind", ["text", "tokens", "seq2seq", "embeddings"])
def test_what_is_unset_follows_from_the_rules_of_auto(here, kind, request, tmp_path):
    write_rows(file := tmp_path / "rows.jsonl", SAMPLES[kind].rows(200, 0))
    model = str(request.getfixturevalue(SAMPLES[kind].base))

    def recipe(flow, **values):
        form = flow.form.parse({"data": str(file), "model": model, "gpus": 0} | values)
        prepare = auto.prepare if flow is auto.auto else finetune.prepare
        found = run_as_flow("recipe", lambda store: prepare(form, store).job.recipe.model_dump())
        return {name: found[name] for name in ("max_steps", "lr", "max_length")}

    usual = recipe(own := getattr(finetune, kind))
    assert usual == recipe(auto.auto)
    adapted = recipe(own, lora_rank=4, epochs=2, max_length=usual["max_length"])
    assert adapted["max_steps"] is None
    assert adapted["lr"] > 3 * usual["lr"]


def test_a_tagger_that_marks_nothing_is_told_so(here, tiny_model, tmp_path):
    rows = [{"tokens": ["the"] * 40 + [f"a{'b' * (n % 9)}{'c' * (n // 9)}"], "ner_tags": ["O"] * 41} for n in range(90)]
    for row in rows[::3]:
        row["ner_tags"] = ["B-X"] + ["O"] * 40
    write_rows(file := tmp_path / "rows.jsonl", rows)
    result = finetune.tokens(data=str(file), model=str(tiny_model), gpus=0, max_steps=10, lr=1e-2, promote="live")
    assert result["metrics"]["validation"] == {"rows": ANY, "f1": 0, "precision": None, "recall": 0}
    assert "no better than marking nothing" in result["warnings"]["No better than a constant"]
    assert result["promotion"]["outcome"] == "rejected"


def test_preference_models_of_different_bases_are_not_compared_by_their_rewards(here, tiny_lm, tmp_path):
    write_rows(file := tmp_path / "pairs.jsonl", SAMPLES["preference"].rows(120, 0))
    other = make_language_model(tmp_path / "other", hidden_size=16, intermediate_size=16)
    values = {"data": str(file), "gpus": 0, "validation_fraction": 0.4, "lr": 1e-2, "answer_rows": 0}
    finetune.preference(**values, model=str(tiny_lm), max_steps=1, tag="live")
    verdict = finetune.preference(**values, model=str(other), max_steps=20, promote="live")["promotion"]
    assert verdict["outcome"] == "undecided"
    assert "different bases" in verdict["reason"]
    assert finetune.preference(**values, model="@live", max_steps=20, promote="live")["promotion"]["promoted"]
    with pytest.raises(InputError, match="cannot rank different bases"):
        sweep.grid(**values, deployment="preference", grid={"model": [str(tiny_lm), str(other)]})


def test_merged_weights_have_the_models_scores_only_if_they_are_not_rounded(glue, tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_finetune.client.transfer.run_engine", run_here)
    glue(lora_rank=2, tag="adapter")
    for dtype, has_scores in {"fp32": True, "bf16": False}.items():
        pull("adapter", tmp_path / dtype, Merging(True, dtype))
        assert ("accuracy" in (tmp_path / dtype / "README.md").read_text()) is has_scores


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["250", "250.0", "250.00", "V58", "IT", "it"], 5),
        (["250", "250.0", "1", "other"], 3),
        (["1.1", "1.2", "2.1", "2.2", "3.1"], "could be a number or a code"),
        (["1.1", "1.10", "1.2"], "could be a number or a code"),
        (["1.0", "1.5", "1.50", "3.5", "5.0"], 0),
        (["0.10", *(f"{n / 10}" for n in range(59))], 0),
    ],
)
def test_codes_stay_apart(tmp_path, labels, expected):
    file = save_csv(
        tmp_path / "rows.csv", [(text, labels[n % len(labels)]) for n, (text, _) in enumerate(at_random(60))]
    )
    options = {"kind": "classification"} if isinstance(expected, str) or "other" in labels else {}
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            summarise(DataSource(data=file))
        expected = len(labels)
    assert len(summarise(DataSource(data=file, **options)).summary.labels) == expected
