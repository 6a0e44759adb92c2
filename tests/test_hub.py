"""Data and models from the Hub."""

import sys

import pytest

from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import files_in
from tests.support.bench import rows_of
from tests.support.environment import NOWHERE
from tests.support.hub import Hub
from tests.support.installs import must
from tests.support.processes import cli
from tests.support.samples import make_data


@pytest.fixture
def hub(api, store, tmp_path, monkeypatch):
    hub = Hub("nyu-mll/glue")
    for name in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with hub.serving() as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        yield hub


def test_hub_data_is_pinned_to_a_commit(hub, data, tmp_path):
    old = hub.commit(data)
    first = cli("run", "dataset", "--json").json["dataset"]
    assert first["rows"] == {"train": 35, "validation": 7, "test": 3}
    assert {revision for revision, _ in hub.downloads} == {old}

    hub.commit(make_data(tmp_path / "grown", train=36))
    assert cli("run", "dataset", "--json").json["dataset"]["rows"]["train"] == 36

    hub.downloads.clear()
    assert cli("run", "dataset", "-p", f"data_revision={old}", "--json").json["dataset"] == first | {"cached": True}
    assert hub.downloads == []


def test_an_unknown_model_is_the_users_mistake(hub, store):
    done = cli("run", "glue", "-p", "model=bert-base-caesd")
    assert done.status == 2
    assert done.err.startswith('Error: model: "bert-base-caesd" is neither a folder here nor a model that the Hub')
    assert done.err.count("\n") == 1
    assert files_in(store) == {}


def test_an_unreachable_hub_is_named(hub):
    done = cli("run", "dataset", HF_ENDPOINT=NOWHERE)
    assert done.status == 1
    assert done.err.startswith(f"Error: Cannot reach the Hub at {NOWHERE} for nyu-mll/glue")
    assert done.err.count("\n") == 1


def test_any_hub_dataset_goes_through_the_same_reader(hub, tmp_path):
    (tmp_path / "repo").mkdir()
    rows = "".join(f'"{index} says null\t{["NA", "None"][index % 2]}\n' for index in range(20))
    (tmp_path / "repo/train.tsv").write_text(f"text\tlabel\n{rows}")
    hub.name = "team/tickets"
    hub.commit(tmp_path / "repo")

    dataset = cli("run", "dataset", "-p", "data=team/tickets", "--json").json["dataset"]

    assert dataset["task"] == "text"
    assert dataset["rows"] == {"train": 18, "validation": 2}
    assert rows_of(dataset["uri"], "train")[0] == {"text": '"0 says null', "label": 0, "idx": 0}


STAGE = """
import shutil, sys
from unittest.mock import Mock
from prefect_finetune.data.models import files_to_stage
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.store import open_store
shutil.disk_usage = lambda _: Mock(free=int(sys.argv[2]))
store, model = open_store(sys.argv[3]), ModelSource(origin="hub", name="team/model", version=sys.argv[1])
print(store.publish_known("base", *files_to_stage(model, None), {}).path)
"""


def test_weights_that_would_fill_the_disk_go_to_the_store_one_by_one(hub, tmp_path, tiny_model):
    hub.name = "team/model"
    commit, store = hub.commit(tiny_model), open_store(str(tmp_path / "own store"))

    path = must(sys.executable, "-c", STAGE, commit, 1000, store.uri).out.strip()

    assert not list((tmp_path / "HF_HUB_CACHE").rglob("*.safetensors"))
    fetched = store.fetch(store.load(path), tmp_path / "fetched")
    assert (fetched / "model.safetensors").read_bytes() == (tiny_model / "model.safetensors").read_bytes()
    assert must(sys.executable, "-c", STAGE, commit, 2**40, store.uri).out.strip() == path
    assert list((tmp_path / "HF_HUB_CACHE").rglob("*.safetensors")), "with room to spare, they are cached as usual"
