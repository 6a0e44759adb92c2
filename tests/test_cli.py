"""The command, run as a person runs it."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support.bench import rows_of
from tests.support.environment import EMULATE_GPUS, NOWHERE, STORE
from tests.support.processes import CONTROL_CODES, cli, params
from tests.support.samples import make_data


@pytest.fixture
def small(api, store, data, tiny_model):
    return params({"data": data, "model": tiny_model, "max_steps": 3})


@pytest.fixture(scope="module")
def simultaneous(prefect_url, tiny_model, tmp_path_factory):
    """Four verbose runs of one recipe, started together on an empty store."""
    folder = tmp_path_factory.mktemp("simultaneous")
    values = params({"data": make_data(folder / "data"), "model": tiny_model, "max_steps": 3, "gpus": 2})
    settings = {"PREFECT_API_URL": prefect_url, STORE: folder / "store", EMULATE_GPUS: "true"}
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda _: cli("run", "glue", *values, "--json", "--verbose", **settings), range(4)))


@pytest.mark.xdist_group("simultaneous")
def test_verbose_brings_the_libraries_messages_back(simultaneous):
    (done,) = (each for each in simultaneous if not each.json["model"]["cached"])
    assert "LOAD REPORT" in done.err
    assert "Beginning flow run" in done.err
    assert not CONTROL_CODES.search(done.out + done.err)


@pytest.mark.xdist_group("simultaneous")
def test_simultaneous_runs_on_an_empty_store_train_once_and_agree(simultaneous):
    results = [each.json for each in simultaneous]
    assert sorted(result["model"]["cached"] for result in results) == [False, True, True, True]
    assert len({json.dumps([r["dataset"]["id"], r["model"]["id"], r["metrics"]]) for r in results}) == 1
    assert {(r["training"]["world_size"], r["training"]["emulated"]) for r in results} == {(2, True)}


def test_a_repeat_from_another_folder_trains_nothing_and_imports_no_torch(glue, tmp_path, data, tiny_model):
    first = glue()
    shutil.copytree(data, tmp_path / "elsewhere/rows")
    shutil.copytree(tiny_model, tmp_path / "elsewhere/base")

    values = params({"data": "rows", "model": "./base", "max_steps": 3, "gpus": 2})
    done = cli("run", "finetune/glue", *values, "--json", cwd=tmp_path / "elsewhere", PYTHONPROFILEIMPORTTIME=1)

    assert done.json["model"] == first["model"] | {"cached": True}
    assert done.json["evaluation"]["cached"] is True
    imported = set(re.findall(r"^import time:.*\| +([\w.]+)$", done.err, re.MULTILINE))
    assert "prefect" in imported
    assert not imported & {"torch", "transformers", "prefect_finetune.engine"}


def test_plain_transformers_reproduces_the_score_from_a_pulled_model(glue, tmp_path):
    data = make_data(tmp_path / "mnli", "mnli", validation=60)
    result = glue(task="mnli", data=str(data), max_steps=6, lr=1e-3, max_length=12)

    pulled = cli("pull", result["run"], "-o", tmp_path / "out", "--json").json

    assert pulled["id"] == result["model"]["id"]
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert model.config.id2label == {0: "entailment", 1: "neutral", 2: "contradiction"}
    rows = rows_of(result["dataset"]["uri"], "validation_matched")
    texts = [[row[name] for row in rows] for name in ("premise", "hypothesis")]
    labels = torch.tensor([row["label"] for row in rows])
    output = model(**tokenizer(*texts, padding=True, truncation=True, return_tensors="pt"), labels=labels)
    accuracy = (output.logits.argmax(dim=1) == labels).double().mean().item()
    expected = {"rows": 60, "loss": output.loss.item(), "accuracy": accuracy}
    assert result["metrics"]["validation_matched"] == pytest.approx(expected, abs=1e-5)


def test_pull_overwrites_nothing_and_hands_over_nothing_damaged(glue, tmp_path, data):
    model = glue()["model"]
    assert cli("pull", model["id"], "-o", data).status == 2

    file = Path(model["uri"], "model.safetensors")
    file.write_bytes(file.read_bytes()[::-1])
    done = cli("pull", model["id"], "-o", tmp_path / "out")
    assert done.status == 1
    assert list((tmp_path / "out").iterdir()) == []
    assert "does not match its checksum" in done.err


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("task=mrcp", 'task: "mrcp" is not valid'),
        ("gpu=2", '"gpu" is not a parameter of this deployment. Did you mean "gpus"?'),
        ("gpus=-1", "gpus: -1 is not valid"),
        ("gpus=64", "gpus: the job asks for 64 and this machine has"),
        ("max_length=999", "max_length: "),
    ],
)
def test_bad_input_gets_one_line_and_status_2(small, store, pair, message):
    done = cli("run", "glue", *small, "-p", pair, "--json")
    assert done.status == 2
    assert done.err.splitlines()[-1].startswith(f"Error: {message}")
    assert "Traceback" not in done.err
    assert json.loads(done.out)["error"]["kind"] == "InputError"
    assert not (store / "models").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({STORE: "s3://bucket/prefix"}, "Cannot use the store at s3://bucket/prefix: Could not connect"),
        ({"PREFECT_API_URL": f"{NOWHERE}/api"}, f"Cannot reach the Prefect API at {NOWHERE}"),
    ],
)
def test_an_unreachable_server_gets_one_line_and_status_1(small, changes, message):
    done = cli("run", "glue", *small, **changes)
    assert done.status == 1
    assert done.out == ""
    assert done.err.splitlines()[-1].startswith(f"Error: {message}")
    assert "Traceback" not in done.err
