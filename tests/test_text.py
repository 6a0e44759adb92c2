"""`finetune/text` and `inspect`: users' own rows, from the file to the report."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from prefect_finetune.errors import InputError
from prefect_finetune.flows import evaluate, finetune
from prefect_finetune.formatting import table
from tests.support.bench import history, rows_of
from tests.support.environment import NOWHERE
from tests.support.processes import cli, params
from tests.support.samples import save
from tests.support.servers import artifacts

HOSTILE = "**bold** [link](http://example.com) <img src=x> `code` | cell\n# title \x1b[31m $x^$ www.example.com"


@pytest.fixture
def text(glue, tiny_model):
    defaults = {"model": str(tiny_model), "gpus": 0, "lr": 3e-3, "epochs": 8, "precision": "fp32", "dropout": 0}
    return lambda **values: finetune.text(**defaults | values)


def plain_outputs(result):
    folder, rows = result["model"]["uri"], rows_of(result["dataset"]["uri"], "validation")
    inputs = AutoTokenizer.from_pretrained(folder)([row["text"] for row in rows], padding=True, return_tensors="pt")
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        return model.config, model(**inputs).logits, [row["label"] for row in rows]


def test_classes_with_their_figures_picture_and_mistakes(text, api, tmp_path):
    train = save(tmp_path / "tickets.csv", lambda words: words[0].title())
    rows = [
        ("red cat", "Red"),
        ("green dog", "Green"),
        ("green mat", "Green"),
        ("blue cat", "Blue"),
        ("red dog", "Blue"),
    ]
    pd.DataFrame(rows, columns=["Text", "Label"]).to_excel(tmp_path / "checked.xlsx", index=False)

    result = text(data=train, validation_data=str(tmp_path / "checked.xlsx"))

    scores = result["metrics"]["validation"]
    assert (scores["accuracy"], scores["macro_f1"]) == pytest.approx((4 / 5, (2 / 3 + 1 + 2 / 3) / 3))
    assert result["per_class"]["validation"]["Blue"] == pytest.approx(
        {"rows": 2, "precision": 1, "recall": 0.5, "f1": 2 / 3}
    )
    breakdown = json.loads(Path(result["evaluation"]["uri"], "breakdown.json").read_text())["validation"]
    assert breakdown["confusion"] == [[1, 0, 1], [0, 2, 0], [0, 0, 1]]
    shown = artifacts(api, result)
    assert re.fullmatch(r"\| Blue \| Red \| 0\.9\d\d \| red dog \|", shown["mistakes"].split("\n", 2)[2])
    assert "| 1 | Blue | 2 | 1.000 | 0.500 | 0.667 |" in shown["per-class"]
    assert shown["confusion-matrix"].startswith("data:image/png")
    assert "| length | ok | 0 of 205 (0.0%) rows are cut at 128 tokens. |" in shown["checks"]

    # A file to score need not have every class, nor spell them as the model does.
    (tmp_path / "new.csv").write_text("text,label\nred tree,red\ngreen tree,red\n")
    scored = evaluate.model(model=f"@{result['model']['id']}", data=str(tmp_path / "new.csv"), gpus=0)
    assert scored["metrics"]["validation"]["accuracy"] == 0.5
    assert [row["prediction"] for row in rows_of(scored["evaluation"]["uri"], "predictions/validation")] == [
        "red",
        "Green",
    ]


def test_several_labels_a_row(text, tmp_path):
    result = text(data=save(tmp_path / "rows.csv", "|".join, 300, cues=2), epochs=15)

    config, logits, labels = plain_outputs(result)
    marks = [[index in row for index in range(3)] for row in labels]
    assert config.problem_type == "multi_label_classification"
    assert list(config.label2id) == ["blue", "green", "red"]
    assert result["metrics"]["validation"]["micro_f1"] == pytest.approx(f1_score(marks, logits > 0, average="micro"))
    assert (
        result["metrics"]["validation"]["accuracy"] > 0.9 > 0.5 > result["constant_baseline"]["validation"]["accuracy"]
    )


def test_a_regression_learns_large_targets_and_exports_them_in_their_units(text, tmp_path):
    prices = {"red": 150_000.5, "green": 250_000.5, "blue": 400_000.5}
    data = save(tmp_path / "rows.csv", lambda words: prices[words[0]])
    result = text(data=data)

    _, outputs, labels = plain_outputs(result)
    rmse = (outputs[:, 0] - torch.tensor(labels)).square().mean().sqrt().item()
    assert result["metrics"]["validation"]["rmse"] == pytest.approx(rmse, rel=1e-3)
    assert rmse < 0.15 * result["constant_baseline"]["validation"]["rmse"]

    continued = text(data=data, model=f"@{result['model']['id']}", lr=1e-9, max_steps=1)
    assert continued["metrics"]["validation"]["rmse"] == pytest.approx(rmse, rel=1e-3)


def test_several_labels_a_row_train_alike_on_two_processes(bench, tmp_path, tiny_model):
    dataset = bench.dataset(save(tmp_path / "rows.csv", "|".join, 40, cues=2), None)
    one, two = (history(bench.train(dataset, tiny_model, ranks=ranks, dropout=0, max_steps=5)) for ranks in (1, 2))
    assert two["steps"] == [pytest.approx(step, abs=1e-4) for step in one["steps"]]


def test_rows_are_tokenised_once_per_tokenizer_and_length(bench, data, tiny_model):
    dataset = bench.dataset(data)
    model = bench.train(dataset, tiny_model, ranks=2, max_steps=1)
    bench.train(dataset, tiny_model, max_steps=2)
    bench.evaluate(dataset, model)
    assert bench.notes.count("Tokenising 45 rows") == 1
    bench.evaluate(dataset, model, max_length=16)
    assert bench.notes.count("Tokenising 45 rows") == 2


def test_options_are_in_the_key_and_warnings_come_again_on_a_hit(text, tmp_path, caplog):
    data = save(tmp_path / "rows.csv", lambda words: "" if words == ["red"] else words[0], other=["x", "y"] * 100)
    first, again = text(data=data, max_steps=1), text(data=data, max_steps=1)
    assert again["dataset"]["cached"] is True
    assert caplog.text.count("(has no label), from row") == 2
    assert text(data=data, max_steps=1, label_column="other")["dataset"]["id"] != first["dataset"]["id"]


def test_one_class_fails_before_any_training(text, tmp_path, store):
    with pytest.raises(InputError, match="one class only"):
        text(data=save(tmp_path / "rows.csv", lambda _: "same"))
    assert not (store / "encodings").exists()


def test_plan_shows_the_checks(api, store, tmp_path, tiny_model):
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{'cat ' * n},{n % 2}\n" for n in range(1, 11)))
    done = cli("plan", "text", *params({"data": tmp_path / "rows.csv", "model": tiny_model, "max_length": 8}), "--json")
    checks = {check["check"]: check for check in done.json["checks"]}
    assert {
        "class balance",
        "missing classes",
        "duplicates",
        "conflicting labels",
        "trained rows",
        "model",
    } < checks.keys()
    assert checks["length"]["message"].startswith("4 of 10 (40.0%) rows are cut at 8 tokens.")
    assert checks["length"]["message"] in done.err


def test_inspect_needs_no_model_network_or_server(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'\xef\xbb\xbftext; label\r\nnull;NA\r\n"a;b";None\r\n007;NA\r\nx;\r\n')
    done = cli("inspect", tmp_path / "a.csv", "--json", PREFECT_API_URL=NOWHERE, HF_ENDPOINT=NOWHERE)
    expected = {"rows": 3, "skipped": 1, "kind": "binary", "text_columns": ["text"], "label_column": "label"}
    expected |= {"labels": {"NA": 2, "None": 1}, "separator": "semicolon", "encoding": "utf-8-sig", "header": True}
    assert done.json.items() >= expected.items()
    assert "Skipped 1 row (has no label), from row 5" in done.err

    (tmp_path / "b.csv").write_text("text,label\na,x\nb,X\n")
    done = cli("inspect", tmp_path / "b.csv")
    assert done.status == 2
    assert "one class only" in done.err


def test_users_text_stays_text_in_the_terminal(tmp_path):
    pd.DataFrame({"text": [HOSTILE, "b"], "label": ["\x1b]0;title\x07[red]", "y"]}).to_csv(
        tmp_path / "a.csv", index=False
    )
    done = cli("inspect", tmp_path / "a.csv", LC_ALL="C")
    assert "\\x1b]0;title\\x07[red]" in done.out
    assert "\x1b" not in done.out + done.err


def test_users_text_stays_text_in_markdown_and_pictures(text, api, tmp_path):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(table([{"text": HOSTILE}]))
    _, cell = (token for token in tokens if token.type == "inline")
    assert {child.type for child in cell.children} == {"text"}
    assert "".join(child.content for child in cell.children) == HOSTILE.replace("\n", " ").replace("\x1b", "\\x1b")

    data = save(tmp_path / "rows.csv", lambda words: HOSTILE if words == ["red"] else "日本語")
    shown = artifacts(api, text(data=data, max_steps=1, kind="classification"))
    assert "<img" not in (shown["per-class"] + shown["mistakes"] + shown["checks"]).replace("\\<", "")
