"""`try`, `register` and `pull --merge`, and a flow that closes the loop through the Python API."""

import json
import os
import subprocess

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from prefect import flow
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from prefect_finetune import api as finetune
from prefect_finetune.cli import main
from prefect_finetune.errors import InputError
from prefect_finetune.kinds import REGISTRY, kind_of
from tests.support.environment import STORE
from tests.support.kinds import SAMPLES, labelled_texts
from tests.support.language import FACT_ROWS, make_language_model
from tests.support.processes import cli
from tests.support.samples import write_rows


@pytest.fixture
def registry(tmp_path_factory, monkeypatch):
    """One database for all tests, since making its tables takes seconds."""
    monkeypatch.chdir(folder := tmp_path_factory.getbasetemp())
    yield f"sqlite:///{folder}/mlflow.db"
    mlflow.set_tracking_uri(None)


def test_the_api_has_every_command_but_those_for_machines():
    spelled = {"try": "try_model", "report": "save_report"}
    missing = {name for name in main.commands if spelled.get(name, name) not in finetune.__all__}
    assert missing == {"up", "aws", "target", "parameters"}


@pytest.mark.parametrize("task", sorted([parts.task for parts in REGISTRY]))
def test_try_and_mlflow_answer_as_batch_prediction_does(task, bench, registry, request, monkeypatch):
    sample, kind, texts = SAMPLES[task], kind_of(task), ["the red cat", "green blue dog sat"]
    recipe = {"max_steps": 30, "lr": 5e-3, "lora_rank": 4}
    model = bench.train(bench.of_rows(sample.rows(40, 0)), request.getfixturevalue(sample.base), **recipe)
    options = {"max_new_tokens": 6} if kind.generates else {}
    records = [kind.question([text], [], None) for text in texts]
    wanted = [bench.predict([record], model, **options)[0] for record in records]
    monkeypatch.setenv(STORE, bench.store.uri)

    with finetune.try_model(model.id, finetune.Predicting(**options), gpus=0) as ask:
        for text, row in zip(texts, wanted, strict=True):
            ask.history.clear()
            found = ask(text, on_text=(pieces := []).append)
            assert list(found) == list(row)
            assert found == _roughly(row)
            assert "".join(pieces).strip() == (row["prediction"].strip() if kind.generates else "")
            assert kind.generates or kind.describe_prediction(found, [])

    made = finetune.register(model.id, "ours", alias="live", mlflow_uri=registry)
    served = mlflow.pyfunc.load_model(made["uri"]).predict(pd.DataFrame(records), params=options or None)
    for found, row in zip(served["prediction"], wanted, strict=True):
        if task == "tokens":
            assert json.loads(found) == [{n: each[n] for n in ("start", "end", "label")} for each in row["prediction"]]
        else:
            assert found == (pytest.approx(row["prediction"], abs=1e-4) if task == "embeddings" else row["prediction"])


def _roughly(row):
    return json.loads(json.dumps(row), parse_float=lambda text: pytest.approx(float(text), abs=1e-5))


def test_registering_again_moves_the_alias_and_adds_no_version(here, tiny_model, registry):
    dataset = here.of_rows(labelled_texts(30, 0))
    first, second = (here.train(dataset, tiny_model, max_steps=steps) for steps in (1, 2))
    accuracy = here.evaluate(dataset, first).details["metrics"]["validation"]["accuracy"]
    finetune.tag(first.id, "production")
    made = [finetune.register(ref, "router", mlflow_uri=registry) for ref in ("production", second.id, first.id)]

    assert [(each["version"], each["alias"]) for each in made] == [
        (1, "production"),
        (2, "candidate"),
        (1, "candidate"),
    ]
    version = mlflow.MlflowClient().get_model_version_by_alias("router", "candidate")
    assert (version.tags["model_id"], float(version.tags["validation/accuracy"])) == (
        first.id,
        pytest.approx(accuracy, 1e-5),
    )
    assert mlflow.models.get_model_info("models:/router@production").signature.inputs.input_names() == ["text"]
    mlflow.set_tracking_uri(None)
    with pytest.raises(InputError, match="Give --mlflow-uri"):
        finetune.register("production")


def test_the_prompt_loop_keeps_each_models_own_conversation(taught, monkeypatch):
    bench, model = taught
    monkeypatch.setenv(STORE, bench.store.uri)
    words = ["prefect-finetune", "try", model.id, "--against", "base", "--gpus=0", "-p", "max_new_tokens=16", "--json"]
    done = subprocess.run(words, input="cat\n\ndog\n/new\nowl\n", capture_output=True, text=True, timeout=300)
    cat, dog, owl = map(json.loads, done.stdout.splitlines())

    assert (cat["prediction"], owl["prediction"], owl["prompt"]) == ("purrs", "hoots at night", "owl")
    assert cat["against"]["prediction"] != "purrs"
    for first, second in ((cat, dog), (cat["against"], dog["against"])):
        assert [each["content"] for each in second["messages"]] == ["cat", first["prediction"], "dog"]
    assert cli("try", model.id, "dog", "--gpus=0").out == "barks loudly\n"
    for words, problem in {("a", "b"): "reads 1 text at a time", ("a", "-p", "top_k=2"): "does not apply"}.items():
        refused = cli("try", model.id, *words)
        assert (refused.status, problem in refused.err) == (2, True)


def test_a_merged_model_has_its_bases_dtype_and_the_umasks_mode(here, tmp_path):
    base = make_language_model(tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    model, before = here.train(here.conversations(FACT_ROWS), base, max_steps=3, lora_rank=4), os.umask(0o027)
    try:
        finetune.pull(model.id, tmp_path / "own", merge=True)
        finetune.pull(model.id, tmp_path / "wide", merge=True, dtype="fp32")
    finally:
        os.umask(before)

    own, wide = (load_file(tmp_path / name / "model.safetensors") for name in ("own", "wide"))
    assert {each.dtype for each in wide.values()} == {torch.float32}
    torch.testing.assert_close(own, {name: each.bfloat16() for name, each in wide.items()}, atol=0, rtol=0)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "own").dtype == torch.bfloat16
    assert {each.stat().st_mode & 0o777 for each in (tmp_path / "own").iterdir()} == {0o640}


def test_a_users_flow_sweeps_tags_predicts_and_pulls(here, tiny_model, tmp_path):
    write_rows(data := tmp_path / "rows.jsonl", rows := labelled_texts(80, 0))

    @flow
    def weekly():
        shared = {"data": str(data), "model": str(tiny_model), "lr": 5e-3, "gpus": 0, "precision": "fp32"}
        best = finetune.sweep("text", {"max_steps": [1, 30]}, **shared).best
        assert finetune.plan("text", max_steps=30, **shared)["cached"]["model"]
        finetune.tag(best, "best")
        made = finetune.predict("@best", str(data), finetune.Compute(gpus=0), output=tmp_path / "answers.csv")
        return best, made.rows, finetune.pull("best", tmp_path / "model")["id"]

    best, count, pulled = weekly()
    assert (count, pulled, finetune.show("best")["recipe"]["max_steps"]) == (80, best, 30)
    assert np.mean(pd.read_csv(tmp_path / "answers.csv")["prediction"] == [row["label"] for row in rows]) > 0.9
