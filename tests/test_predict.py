"""Running a model over rows: one output for each, in order, whatever the batches, ranks and interruptions."""

import csv
import json
import os
import signal
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from prefect_finetune.errors import FinetuneError, InputError
from prefect_finetune.launch.engine import run_engine
from prefect_finetune.spec.jobs import Progress
from prefect_finetune.store import open_store
from tests.support.bench import rows_of, run_here, signal_ranks_at
from tests.support.language import FACT_ROWS, FACTS, make_language_model, make_pairs
from tests.support.samples import make_model, write_rows

PROMPTS = [{"prompt": row["prompt"]} for row in make_pairs(8)]


def texts(rows):
    return [row["prediction"] for row in rows]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_greedy_output_is_the_same_in_batches_of_1_and_8(bench, tmp_path, kind):
    model = make_language_model(tmp_path / kind, kind, initializer_range=0.5)
    alone, together = (bench.predict(PROMPTS, model, tokens=tokens, max_new_tokens=12) for tokens in (1, 8192))
    assert alone == together
    assert len(set(texts(alone))) > 1


def test_answers_end_or_say_why_not(taught):
    bench, model = taught
    asked = [
        {"prompt": "owl", "n": 1},
        {"prompt": " ", "n": 2},
        {"prompt": "x" * 300, "n": 3},
        {"prompt": "cow", "n": 4},
    ]
    rows = bench.predict(asked, model, max_new_tokens=8)
    assert [(row["n"], row["prediction"], row["finish_reason"]) for row in rows] == [
        (1, "hoots at", "length"),
        (2, None, "no_prompt"),
        (3, None, "prompt_too_long"),
        (4, "moos", "stop"),
    ]
    assert {row["model_id"] for row in rows} == {model.id}


def test_a_prompt_near_the_models_limit_does_not_shorten_its_neighbour(bench, tmp_path):
    model = make_language_model(tmp_path / "gpt2", "gpt2")  # its positions end at 256
    long, short = bench.predict([{"prompt": "x" * 225}, {"prompt": "x"}], model, max_new_tokens=30)
    assert long["finish_reason"] == "length"
    assert short == bench.predict([{"prompt": "x"}], model, max_new_tokens=30)[0]


def test_samples_differ_from_each_other_and_not_with_the_batches(bench, tiny_lm):
    options = {"samples": 3, "temperature": 1.0, "max_new_tokens": 8}
    rows = bench.predict(PROMPTS, tiny_lm, **options)
    assert [(row["prompt"], row["sample"]) for row in rows] == [(p["prompt"], n) for p in PROMPTS for n in range(3)]
    assert len(set(texts(rows))) == 24
    assert bench.predict(PROMPTS, tiny_lm, tokens=1, shard_rows=3, **options) == rows
    assert texts(bench.predict(PROMPTS, tiny_lm, seed=1, **options)) != texts(rows)


def test_draws_follow_the_models_probabilities(taught):
    bench, model = taught
    tokenizer, network = AutoTokenizer.from_pretrained(model.uri), AutoModelForCausalLM.from_pretrained(model.uri)
    logits = network(**tokenizer("### User:\ncat\n### Assistant:\n", return_tensors="pt")).logits[0, -1]
    options = {"samples": 1000, "temperature": 2.0, "max_new_tokens": 1}

    drawn = Counter(texts(bench.predict([{"prompt": "cat"}], model, **options)))

    expected = (logits / 2).softmax(0).max().item()
    assert 0.2 < expected < 0.8
    assert drawn["p"] / 1000 == pytest.approx(expected, abs=0.05)
    assert set(texts(bench.predict([{"prompt": "cat"}], model, top_p=0.1, **options))) == {"p"}


@pytest.mark.sharded
def test_a_killed_run_resumes_by_shard_on_another_number_of_processes(bench, tiny_lm):
    rows, options = make_pairs(60), {"temperature": 1.0, "samples": 2, "max_new_tokens": 24}
    with pytest.raises(FinetuneError, match="SIGKILL"):
        job = bench.predict_job(rows, tiny_lm, ranks=2, shard_rows=3, **options)
        run_engine(job, signal_ranks_at(12, signal.SIGKILL))
    os.truncate(next(Path(bench.store.uri).glob("checkpoints/*/000000000009-*/*.parquet")), 10)

    result = bench.result(bench.predict_job(rows, tiny_lm, shard_rows=20, **options))

    assert result["resumed_from_row"] == 9
    assert "The shard after row 9 is unusable" in bench.notes
    assert [event.done for event in bench.events if isinstance(event, Progress)] == [29, 49, 60]
    assert rows_of(bench.store.load(result["path"]).uri, "predictions") == bench.predict(rows, tiny_lm, **options)
    assert not list(Path(bench.store.uri).glob("checkpoints/*/*"))


@pytest.fixture
def classifier(tmp_path):
    return make_model(tmp_path / "classifier", ["warm", "cold", "=odd"])


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.sharded)])
def test_a_classifier_gives_the_label_and_probabilities_of_plain_transformers(bench, classifier, ranks):
    asked = [{"text": "red cat " * (n % 5) + "dog"} for n in range(11)]
    inputs = AutoTokenizer.from_pretrained(classifier)([r["text"] for r in asked], padding=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(classifier)(**inputs).logits.softmax(1)

    *rows, empty = bench.predict([*asked, {"text": ""}], classifier, ranks=ranks, shard_rows=5, tokens=20)

    names = ["warm", "cold", "=odd"]
    torch.testing.assert_close(torch.tensor([[row[f"p({name})"] for name in names] for row in rows]), expected)
    assert texts(rows) == [names[index] for index in expected.argmax(1)]
    assert empty["prediction"] is None
    assert empty["p(warm)"] is None
    assert empty["reason"] == "no_text"
    assert {row["reason"] for row in rows} == {None}


def test_a_classifier_ranks_its_labels_and_holds_back_when_unsure(bench, classifier):
    asked = [{"text": "red cat " * n} for n in range(6)]
    sure = sorted(row["confidence"] for row in bench.predict(asked, classifier)[1:])[2]

    empty, *rows = bench.predict(asked, classifier, top_k=2, min_confidence=sure, shard_rows=2)

    assert empty["reason"] == "no_text"
    assert empty["top_1"] is None
    assert sum(row["prediction"] is None for row in rows) == 2
    for row in rows:
        first, second, _ = sorted(((row[f"p({name})"], name) for name in ("warm", "cold", "=odd")), reverse=True)
        assert [(row[f"top_{n}_probability"], row[f"top_{n}"]) for n in (1, 2)] == [first, second]
        expected = (first[1], None) if first[0] >= sure else (None, "low_confidence")
        assert (row["prediction"], row["reason"], row["confidence"]) == (*expected, first[0])


@pytest.fixture
def predict(api, store, classifier, monkeypatch):
    from prefect_finetune.flows.predict import batch

    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", run_here)
    return lambda data, output=None, **values: batch(
        **{"model": str(classifier), "data": str(data), "output": output and str(output), "gpus": 0} | values
    )["predictions"]


def test_the_inputs_columns_come_back_as_they_were_in_each_format(predict, tmp_path):
    rows = [
        {"id": 1, "text": "=SUM(A1) red", "price": -1.5, "meta": {"tags": [1, "b"]}, "code": "007", "prediction": True},
        {"id": 2**62, "text": "blue\n猫", "price": 2, "meta": None, "code": 7, "prediction": False},
    ]
    write_rows(tmp_path / "in.jsonl", rows)

    first, *others = (
        predict(tmp_path / "in.jsonl", tmp_path / "new" / f"out.{s}") for s in ("jsonl", "parquet", "csv")
    )

    assert [(each["id"], each["cached"], each["rows"]) for each in others] == [(first["id"], True, 2)] * 2
    assert first["cached"] is False
    assert [each["guarded_cells"] for each in (first, *others)] == [0, 0, 3]
    lines = list(map(json.loads, (tmp_path / "new/out.jsonl").read_text().splitlines()))
    assert json.dumps([{name: line[name] for name in rows[0]} for line in lines]) == json.dumps(rows)
    assert list(lines[0])[6:] == ["prediction_2", "p(warm)", "p(cold)", "p(=odd)", "confidence", "model_id"]
    assert pq.read_table(tmp_path / "new/out.parquet")["id"].to_pylist() == [1, 2**62]
    with (tmp_path / "new/out.csv").open(newline="") as file:
        cells = [(row["text"], row["price"], row["code"]) for row in csv.DictReader(file)]
    assert cells == [("'=SUM(A1) red", "-1.5", "007"), ("blue\n猫", "2", "7")]


def test_parquet_keeps_its_types_and_csv_its_digits(predict, tmp_path):
    table = pa.table({"text": ["red cat"], "at": [datetime(2026, 1, 2, tzinfo=UTC)], "sum": [Decimal("1.10")]})
    pq.write_table(table, tmp_path / "in.parquet")
    (tmp_path / "in.csv").write_text("zip;text\n00501;red cat\n00544;\n")

    predict(tmp_path / "in.parquet", tmp_path / "out.parquet")
    made = predict(tmp_path / "in.csv", tmp_path / "out.jsonl")

    assert pq.read_table(tmp_path / "out.parquet").select(table.column_names) == table
    assert [json.loads(line)["zip"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == ["00501", "00544"]
    assert made["rows"] == 2
    assert made["unanswered"] == 1


def test_output_goes_to_s3(predict, tmp_path, s3_store):
    write_rows(tmp_path / "in.jsonl", [{"text": "red cat"}])
    predict(tmp_path / "in.jsonl", f"{s3_store}/out.jsonl")
    assert json.loads(open_store(s3_store).backend.read("out.jsonl"))["text"] == "red cat"


@pytest.mark.parametrize(
    ("output", "values", "message"),
    [
        ("out.xls", {}, "does not end in .jsonl, .parquet, .csv, .xlsx"),
        ("in.jsonl", {}, "is the input, which would be lost"),
        ("in.jsonl/out.csv", {}, "cannot be written"),
        ("out.csv", {"temperature": 0.5}, "temperature: it does not apply to .* which is a classifier"),
    ],
)
def test_mistakes_are_refused_before_any_work(predict, store, tmp_path, output, values, message):
    write_rows(tmp_path / "in.jsonl", [{"text": "red cat"}])
    with pytest.raises(InputError, match=message):
        predict(tmp_path / "in.jsonl", tmp_path / output, **values)
    assert not (store / "predictions").exists()


def test_a_chat_that_ends_with_an_answer_is_answered_again(taught):
    bench, model = taught
    rows = [{"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": "?"}]} for p in FACTS]
    assert texts(bench.predict(rows, model)) == texts(bench.predict(FACT_ROWS, model)) == list(FACTS.values())
