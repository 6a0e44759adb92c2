"""What a release promises to later ones: its stores open, and what was wrong in them is done again."""

import io
import json
import tarfile
from pathlib import Path

import pytest

from prefect_finetune import api as steps
from prefect_finetune import keys
from prefect_finetune.cli import browse
from prefect_finetune.cli.output import Output
from prefect_finetune.errors import StoreError
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import cached_note, files_in
from tests.support.bench import run_here
from tests.support.environment import STORE
from tests.support.old_store import ARCHIVES, start
from tests.support.processes import cli

RELEASES = sorted(file.name.removesuffix(".tar.xz") for file in ARCHIVES.glob("*.tar.xz"))
every_release = pytest.mark.parametrize("old", RELEASES, indirect=True)


@pytest.fixture
def old(request, api, tmp_path, monkeypatch):
    """Work in a team's folder as a release left it. Gives what its runs were asked, and what they answered."""
    with tarfile.open(ARCHIVES / f"{getattr(request, 'param', '0.3.0')}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(STORE, "store")
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", run_here)
    return json.loads(Path("runs.json").read_text())


def answer(command, *arguments):
    """The JSON of a command's function."""
    command(*arguments, Output(stream := io.StringIO(), as_json=True))
    return json.loads(stream.getvalue())


@every_release
def test_an_old_store_opens_whole(old, tmp_path):
    made = {name: each["result"] for name, each in old["finished"].items()}
    listed = answer(browse.list_artifacts, ["model", "dataset", "evaluation", "prediction"], 100, 1)["artifacts"]
    kinds = ("dataset", "model", "evaluation", "predictions")
    assert {each["id"] for each in listed} == {
        run[kind]["id"] for run in made.values() for kind in kinds if kind in run
    }
    for each in listed:
        assert answer(browse.show, each["id"])["kind"] == each["kind"]
        assert steps.pull(each["id"], tmp_path / each["id"])["id"] == each["id"]

    live = answer(browse.show, "production")
    assert live["id"] == made["second"]["model"]["id"]
    assert live["scores"][0]["metrics"] == made["second"]["metrics"]
    assert live["history"][-1]["verdict"]["holder"] == made["first"]["model"]["id"]
    assert answer(browse.show, made["adapter"]["run"])["id"] == made["adapter"]["model"]["id"]
    assert steps.undo_tag("production")["id"] == made["first"]["model"]["id"]


@every_release
def test_an_old_manifests_details_read_as_they_were_written(old):
    store = open_store("store")
    readers = {"datasets": "as_dataset", "models": "as_model", "evaluations": "as_evaluation"}
    readers |= {"predictions": "as_predictions"}
    for folder, reader in readers.items():
        for path in Path("store", folder).iterdir():
            artifact = store.load(f"{folder}/{path.name}")
            details = getattr(artifact, reader).model_dump(exclude_unset=True)
            assert {field: details[field] for field in artifact.details} == artifact.details


@pytest.mark.parametrize(("old", "is_kept"), [("0.3.0", False), ("0.4.0", True)], indirect=["old"])
def test_an_old_stores_training_is_paid_for_again_only_if_it_may_be_wrong(old, is_kept):
    """0.3.0 read text such as [SEP] as a special token. Both releases' scores may count trained rows."""
    before = old["finished"]["second"]["result"]
    assert "earlier version" in answer(browse.show, before["model"]["id"])["scores"][0]["findings"]
    again = start(*old["finished"]["second"]["run"])
    assert again["model"]["cached"] == is_kept
    assert again["evaluation"]["cached"] is False
    assert (again["model"]["id"] == before["model"]["id"]) is is_kept
    assert start(*old["finished"]["second"]["run"])["attempts"] == []
    (scores,) = answer(browse.show, again["model"]["id"])["scores"]
    assert "earlier version" not in scores["findings"]
    assert start(*old["unfinished"])["training"]["resumed_from_step"] == 4


@pytest.mark.parametrize("old", ["0.4.0"], indirect=True)
@pytest.mark.parametrize("name", ["text", "tokens", "seq2seq", "embeddings", "preference"])
def test_an_old_model_of_each_kind_is_scored_on_its_old_dataset(old, name):
    before = old["finished"][name]["result"]
    values = {"model": f"@{before['model']['id']}", "data": f"@{before['dataset']['id']}", "max_new_tokens": 4}
    again = start("evaluate", values)
    left_out = again["rows_left_out"].get("validation", 0)
    assert again["dataset"]["rows"]["validation"] + left_out == before["dataset"]["rows"]["validation"]
    assert again["metrics"]["validation"].keys() >= before["metrics"]["validation"].keys()


@pytest.mark.parametrize("old", ["0.4.0"], indirect=True)
def test_what_an_earlier_version_worked_out_from_an_artifact_is_worked_out_again(old):
    store, path = open_store("store"), f"evaluations/{old['finished']['second']['result']['evaluation']['id']}"
    assert store.read_record(f"notes/{path}/intervals.json")["value"] != "new"
    assert [cached_note(store, path, "intervals", lambda each=each: each) for each in ("new", "newer")] == ["new"] * 2


@every_release
@pytest.mark.parametrize("name", ["second", "adapter"])
def test_an_old_model_scores_as_it_did(old, name):
    before = old["finished"][name]["result"]
    values = {"model": f"@{before['model']['id']}", "data": f"@{before['dataset']['id']}", "refresh": True}
    assert start("evaluate", values)["metrics"]["validation"] == pytest.approx(before["metrics"]["validation"], 1e-4)


def test_a_store_in_a_newer_format_is_refused_and_left_alone(old):
    open_store("store").backend.write("finetune-store.json", b'{"format": 2}')
    before, problem = files_in(Path("store")), "is in store format 2, and this version reads up to 1. Upgrade"
    with pytest.raises(StoreError, match=problem):
        start("glue", {"data": "data", "model": "bert"})
    done = cli("gc", "--unused-for", "1s")
    assert done.status == 1
    assert problem in done.err
    assert files_in(Path("store")) == before


def test_the_keys_of_trained_models_stay_as_released():
    """Checkpoints are found by them."""
    model = ModelSource(origin="hub", name="bert", version="c0ffee")
    found = [
        keys.finetune_key("d", model, Recipe()),
        keys.finetune_key("d", model, Recipe(max_steps=7, lora_rank=8, lora_targets="v,q", quantize="nf4")),
        keys.stage_key(model),
    ]
    assert [key.digest for key in found] == [
        "ad86ce3d766b1e7db915261edbc5e830",
        "f49434c096d24e668dd3ac85aabf1c10",
        "62c426460759ed0307d205fa355fed40",
    ]
