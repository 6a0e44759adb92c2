"""`try`, `register` and `pull --merge`, and a flow that closes the loop through the Python API."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import get_args

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from prefect import flow
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from prefect_finetune import api as finetune
from prefect_finetune import kinds
from prefect_finetune.cli import main
from prefect_finetune.errors import InputError
from prefect_finetune.kinds import kind_of
from prefect_finetune.spec.reading import GlueTask
from tests.support.environment import STORE
from tests.support.kinds import labelled_texts, mlflow_registry
from tests.support.language import FACT_ROWS, make_language_model
from tests.support.processes import cli
from tests.support.samples import write_rows
from tests.support.shelf import Shelf


@pytest.fixture
def registry(tmp_path_factory):
    with mlflow_registry(tmp_path_factory.getbasetemp()) as uri:
        yield uri


def test_a_task_of_a_later_release_is_not_taken_for_a_classifier(here):
    shelf = Shelf(here.store)
    model = shelf.model("weights", shelf.dataset(), task="ranking")
    with pytest.raises(InputError, match='"ranking" is no kind of training'), finetune.try_model(model.id):
        pass
    assert {kind_of(task).task for task in (*get_args(GlueTask), "tickets", "regression")} == {"text"}


def test_no_kind_loads_torch_outside_the_engine():
    scripts = [str(each) for each in Path(kinds.__file__).parent.glob("*/mlflow_model.py")]
    code = (
        "import runpy, sys; from prefect_finetune import kinds; kinds.training_forms()\n"
        f"for script in {scripts}: runpy.run_path(script)\n"
        "print(sorted({'torch', 'transformers', 'prefect_finetune.engine'} & sys.modules.keys()))"
    )
    assert scripts
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_api_has_every_command_but_those_for_machines():
    spelled = {"try": "try_model", "report": "save_report"}
    missing = {name for name in main.commands if spelled.get(name, name) not in finetune.__all__}
    assert missing == {"up", "aws", "target", "parameters"}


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
    assert version.tags["model_id"] == first.id
    assert float(version.tags["validation/accuracy"]) == pytest.approx(accuracy, 1e-5)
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

    assert cat["prediction"] == "purrs"
    assert owl["prediction"] == "hoots at night"
    assert owl["prompt"] == "owl"
    assert cat["against"]["prediction"] != "purrs"
    for first, second in ((cat, dog), (cat["against"], dog["against"])):
        assert [each["content"] for each in second["messages"]] == ["cat", first["prediction"], "dog"]
    assert cli("try", model.id, "dog", "--gpus=0").out == "barks loudly\n"
    for words, problem in {("a", "b"): "reads 1 text at a time", ("a", "-p", "top_k=2"): "does not apply"}.items():
        refused = cli("try", model.id, *words)
        assert refused.status == 2
        assert problem in refused.err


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
    assert count == 80
    assert pulled == best
    assert finetune.show("best")["recipe"]["max_steps"] == 30
    assert np.mean(pd.read_csv(tmp_path / "answers.csv")["prediction"] == [row["label"] for row in rows]) > 0.9
