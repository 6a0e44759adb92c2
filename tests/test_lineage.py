"""The commands that read the store, and those that hand a model over."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from transformers import pipeline

from prefect_finetune.cli.output import parse_parameters
from prefect_finetune.data.scratch import scratch_folder
from prefect_finetune.deployments.catalog import find_deployment
from prefect_finetune.lineage.listing import list_page
from prefect_finetune.spec.run_names import short_name
from prefect_finetune.store.tags import set_tag
from tests.support.hub import WritableHub
from tests.support.processes import cli
from tests.support.samples import write_rows


def test_show_compare_and_the_command_that_reproduces(glue, tiny_model, tmp_path):
    first, second = glue(tag="v0.0.2"), glue(lr=1e-3, max_steps=40, lora_rank=2, lora_targets="query,value")

    shown = cli("show", short_name(second["run"]), "--json")
    found = shown.json
    assert found["id"] == second["model"]["id"]
    assert found["run"] == second["run"]
    assert found["spend"] == second["spend"]
    assert found["dataset"]["id"] == second["dataset"]["id"]
    assert found["base_model"] == second["base_model"]
    assert {name: found["scores"][0][name] for name in ("metrics", "intervals")}.items() <= second.items()
    for text in ("lr=0.001", "transformers 5.", "1 x CPU process", "on machines", "95% interval"):
        assert text in shown.err
    _, _, name, *words = shlex.split(found["command"])
    again = find_deployment(name).flow(**parse_parameters(words[1::2]), gpus=0)
    assert again["model"] == second["model"] | {"cached": True}

    compared = cli("compare", "@v0.0.2", second["model"]["id"][:8], "--json").json
    assert compared["differences"].keys() == {"lr", "max_steps", "lora_rank", "lora_targets"}
    accuracy = compared["scores"][0]
    assert [accuracy[side] for side in "ab"] == [each["metrics"]["validation"]["accuracy"] for each in (first, second)]
    assert accuracy["interval"][0] <= accuracy["difference"] <= accuracy["interval"][1]

    lines = cli("ls").out.splitlines()
    assert [line.split()[1] for line in lines[:4]] == ["kind", "model", "model", "dataset"]
    assert lines[2].startswith(first["model"]["id"][:12])
    assert lines[2].split()[-2:] == [short_name(first["run"]), "v0.0.2"]
    assert glue(model="@v0.0.2")["base_model"]["version"] == first["model"]["id"]


def test_a_listing_reads_only_its_page(shelf, monkeypatch):
    rows = shelf.dataset()
    ids = {shelf.scored(f"m{right}", rows, right).id for right in range(100, 107)}
    reads, read = [], shelf.store.backend.read
    monkeypatch.setattr(shelf.store.backend, "read", lambda path: reads.append(path) or read(path))

    pages = [list_page(shelf.store, ["model"], 3, page).as_json() for page in (1, 2, 3, 4)]

    assert [(page["total"], len(page["artifacts"])) for page in pages] == [(7, 3), (7, 3), (7, 1), (7, 0)]
    assert {entry["id"] for page in pages for entry in page["artifacts"]} == ids
    assert sum(path.startswith("models/") for path in reads) == 7
    assert all(entry["score"]["value"] == int(entry["run"][1:]) / 200 for entry in pages[0]["artifacts"])


@pytest.mark.parametrize("shelf", ["folder"], indirect=True)
def test_tag_and_gc_from_the_command_line(shelf):
    rows = shelf.dataset()
    a, b, spare = (shelf.scored(name, rows, 150) for name in "abc")
    set_tag(shelf.store, "live", a.path)
    assert cli("tag", b.id, "live", "--json").json == {"tag": "live", "kind": "model", "id": b.id, "before": a.path}
    assert cli("tag", "--undo", "live").out == f"live stands for {a.path}, and no longer {b.path}\n"
    assert [move["undo"] for move in cli("show", "live", "--json").json["history"]] == [False, False, True]
    assert cli("ls", "tags", "--json").json["tags"][0]["artifact"] == a.path
    assert cli("tag", a.id, "../x").status == cli("tag", "live").status == cli("gc", "--unused-for", "30").status == 2

    planned = cli("gc", "--unused-for", "0.1s", "--dry-run", "--json").json["removed"]
    assert {each["path"] for each in planned if "models" in each["path"]} == {b.path, spare.path}
    assert Path(spare.uri).exists()
    assert cli("gc", "--unused-for", "0.1s", "--json").json["removed"] == planned
    assert not Path(spare.uri).exists()


def test_pull_checks_a_datasets_checksums(glue, tmp_path):
    dataset = glue()["dataset"]
    assert cli("pull", dataset["id"], "-o", tmp_path / "good").status == 0
    file = Path(dataset["uri"], "train.parquet")
    assert (tmp_path / "good" / file.name).read_bytes() == file.read_bytes()
    file.write_bytes(file.read_bytes()[::-1])
    done = cli("pull", dataset["id"], "-o", tmp_path / "bad")
    assert done.status == 1
    assert list((tmp_path / "bad").iterdir()) == []
    assert "does not match its checksum" in done.err


def test_the_card_and_the_report(glue, data, tmp_path):
    row = {"sentence1": "<script>alert(1)</script>", "sentence2": "![x](http://127.0.0.1:9/x.png)"}
    write_rows(data / "mrpc" / "validation.jsonl", [row | {"label": n % 2, "idx": n} for n in range(4)])
    result = glue()

    card = ModelCard.load(Path(result["model"]["uri"], "README.md"))
    scores = {each.metric_type: each.metric_value for each in card.data.eval_results}
    assert scores == {name: result["metrics"]["validation"][name] for name in ("accuracy", "f1")}
    assert str(tmp_path.parent) not in card.content

    assert cli("report", result["model"]["id"], cwd=tmp_path).status == 0
    page = (tmp_path / f"{result['run']}.html").read_text()
    assert page == Path(result["report"]).read_text()
    assert page.count("<img") == page.count('src="data:image/png;base64,') == 2
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "href=" not in page
    assert cli("report", result["run"], cwd=tmp_path).status == 2, "it overwrites nothing"


def test_push_is_private_unless_asked_and_replaces_the_model_in_one_commit(glue, tmp_path):
    hub, result = WritableHub(), glue()
    hub.private["team/open"], hub.files["team/open"] = False, {"adapter_config.json": b"{}", "LICENSE": b"theirs"}
    with hub.serving() as url:
        settings = {"HF_ENDPOINT": url, "HF_TOKEN": hub.token, "HF_HOME": tmp_path / "hf", "HF_HUB_DISABLE_XET": 1}

        def push(*words, **changes):
            return cli("push", result["run"], *words, **settings | changes)

        pushed = push("team/router", "--json").json
        assert pushed["private"] is hub.private["team/router"] is True
        refused, locked = push("team/open"), push("team/router", HF_TOKEN="hf_wrong")
        assert refused.status == 2
        assert locked.status == 2
        assert hub.commits == 1
        assert "is a public repository" in refused.err
        assert "does not let you write" in locked.err
        assert push("team/open", "--public").status == 0

    assert hub.files["team/open"] == hub.files["team/router"] | {"LICENSE": b"theirs"}
    (folder := tmp_path / "pushed").mkdir()
    for name, content in hub.files["team/router"].items():
        (folder / name).write_bytes(content)
    assert (folder / "model.safetensors").read_bytes() == Path(result["model"]["uri"], "model.safetensors").read_bytes()
    assert ModelCard.load(folder / "README.md").data.pipeline_tag == "text-classification"
    labels = json.loads((folder / "config.json").read_text())["label2id"]
    assert pipeline("text-classification", model=str(folder), device="cpu")("red cat")[0]["label"] in labels


KILLED_WHILE_WRITING = """
import os, pathlib, sys
from prefect_finetune.data.scratch import scratch_folder

with scratch_folder(pathlib.Path(sys.argv[1]), ".pulling-") as folder:
    (folder / "half").write_text("of a file")
    os.kill(os.getpid(), 9)
"""


def test_a_rerun_clears_what_a_killed_pull_left_but_not_a_live_ones_files(glue, tmp_path):
    dataset, folder = glue()["dataset"], tmp_path / "pulled"
    with scratch_folder(folder, ".pulling-") as live:
        assert "is in use" in cli("pull", dataset["id"], "-o", folder).err
        assert live.exists()
    subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, folder])
    assert list(folder.glob(".pulling-*/files/half"))
    assert cli("pull", dataset["id"], "-o", folder).status == 0
    assert not list(folder.glob(".*"))

    assert cli("verify", "--json").json["damaged"] == []
    Path(dataset["uri"], "train.parquet").write_bytes(b"")
    done = cli("verify")
    assert done.status == 1
    assert f"Damaged: datasets/{dataset['id']} has 0 of the" in done.out
