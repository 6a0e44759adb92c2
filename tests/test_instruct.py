"""`finetune/instruct` from end to end, with tags, presets and `pull`."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterKey
from prefect.client.schemas.sorting import ArtifactSort
from transformers import AutoModelForCausalLM

from prefect_finetune.coordinator.presets import bundled_presets, read_preset
from prefect_finetune.deployments.catalog import find_deployment
from prefect_finetune.errors import InputError
from prefect_finetune.flows import evaluate, finetune, predict
from prefect_finetune.kinds import kind_of
from tests.support.bench import run_here
from tests.support.language import FACT_ROWS, FACTS, make_language_model, make_pairs
from tests.support.processes import cli, params
from tests.support.samples import write_rows

IDS = torch.arange(1, 31)[None]


@pytest.fixture
def facts(tmp_path):
    write_rows(tmp_path / "facts.jsonl", FACT_ROWS)
    return str(tmp_path / "facts.jsonl")


@pytest.fixture
def instruct(api, store, facts, tiny_lm, monkeypatch):
    """The model is too small to generalise, so it is scored on the rows that it learns, as a benchmark might be."""
    monkeypatch.setattr(kind_of("instruct"), "is_benchmark", lambda _: True)
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", run_here)
    defaults = {"data": facts, "validation_data": facts, "model": str(tiny_lm), "gpus": 0, "precision": "fp32"}
    return lambda **values: finetune.instruct(**defaults | {"max_steps": 2, "max_new_tokens": 16} | values)


def loss(result, of="metrics"):
    return result[of]["validation"]["loss"]


def test_train_tag_predict_and_pull(instruct, api, facts, tmp_path):
    base = make_language_model(tmp_path / "base")
    result = instruct(model=str(base), max_steps=100, lr=1e-2, tag="animals")
    base.rename(tmp_path / "gone")  # the store has all that the adapter needs

    assert loss(result) < loss(result, "baseline") / 4
    assert result["metrics"]["validation"]["rouge_l"] == 1
    wanted = ArtifactFilter(key=ArtifactFilterKey(any_=["answers"]))
    shown = api.read_artifacts(artifact_filter=wanted, sort=ArtifactSort.CREATED_DESC)[0].data
    assert shown.startswith("| row | prompt | before | after | reference |")
    assert "| hoots at night | hoots at night |" in shown

    predict.batch(model="@animals", data=facts, output=str(tmp_path / "out.jsonl"), gpus=0)
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [(row["prediction"], row["model_id"]) for row in rows] == [
        (a, result["model"]["id"]) for a in FACTS.values()
    ]
    again = evaluate.model(model="@animals", data=facts, gpus=0, answer_rows=0)
    assert (loss(again), loss(again, "baseline")) == pytest.approx((loss(result), loss(result, "baseline")))

    assert cli("pull", "animals", "-o", tmp_path / "adapter", "--json").json["adapter"]
    assert not cli("pull", "@animals", "-o", tmp_path / "whole", "--merge", "--json").json["adapter"]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")(IDS).logits
    for loader in (AutoPeftModelForCausalLM, AutoModelForCausalLM):
        torch.testing.assert_close(loader.from_pretrained(tmp_path / "adapter")(IDS).logits, merged, atol=1e-3, rtol=0)


def test_training_goes_on_from_an_adapter(instruct):
    first = instruct(max_steps=10, lr=1e-2)
    for rank in (0, 4):
        second = instruct(model=f"@{first['model']['id']}", lora_rank=rank, lr=1e-3)
        assert loss(second, "baseline") == pytest.approx(loss(first), abs=1e-4)
        assert loss(second) < loss(first)


def test_the_way_of_fitting_it_into_memory_is_not_in_the_key(instruct):
    first = instruct()
    assert instruct(processes=2, strategy="fsdp", gradient_checkpointing=True)["model"] == first["model"] | {
        "cached": True
    }
    assert not instruct(lora_rank=4)["model"]["cached"]


def test_a_tag_moves_and_keeps_its_history(instruct, store):
    first, second = instruct(tag="best"), instruct(seed=1)
    assert cli("tag", second["run"], "best", "--json").json["before"] == f"models/{first['model']['id']}"
    moves = json.loads((store / "tags/best.json").read_text())["history"]
    assert [move["artifact"] for move in moves] == [f"models/{run['model']['id']}" for run in (first, second)]
    assert cli("tag", "best", "../x").status == 2


def test_each_flow_refuses_the_others_data(instruct, facts, tiny_model, tmp_path):
    write_rows(tmp_path / "labels.jsonl", [{"text": f"red {n}", "label": n % 2} for n in range(20)])
    with pytest.raises(InputError, match=r"it holds conversations\. Use finetune/instruct"):
        finetune.text(data=facts, model=str(tiny_model))
    with pytest.raises(InputError, match="no layout of conversations"):
        instruct(data=str(tmp_path / "labels.jsonl"))


def test_a_plan_shows_memory_and_refuses_what_cannot_fit(api, store, facts, tmp_path):
    folder = make_language_model(tmp_path / "model")
    values = {"data": facts, "model": folder, "gpus": 0, "lora_rank": 0}
    shown = cli("plan", "instruct", *params(values), "--json")
    assert {"weights", "gradients", "optimizer", "activations", "logits"} < shown.json["memory"]["parts"].keys()
    assert "Layout:      single" in shown.err

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**32}))
    refused = cli("plan", "instruct", *params(values))
    assert refused.status == 2
    assert "What would fit: " in refused.err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dolly", {"lora_rank": 0, "gpus": 8, "strategy": "zero3", "epochs": 1, "lr": 1e-5, "batch_size": 64}),
        (
            "llama2-flashcards",
            {"lora_rank": 8, "lora_alpha": 16, "lora_dropout": 0.1, "lora_targets": ["q_proj", "v_proj"]}
            | {"validation_fraction": 0.2, "lr": 2e-5, "max_steps": 10, "gpus": 0},
        ),
        ("sample-answers", {"samples": 3, "temperature": 0.7, "max_new_tokens": 256}),
    ],
)
def test_the_bundled_presets_are_valid_by_name_and_by_path(name, expected):
    assert list(bundled_presets()) == ["dolly", "llama2-flashcards", "sample-answers"]
    flow = find_deployment(read_preset(name).deployment).flow
    needed = {"model": "m", "data": "d"} if name == "sample-answers" else {}
    for preset in (name, str(bundled_presets()[name])):
        assert flow.validate_parameters(needed | {"preset": preset}).items() >= expected.items()


def test_a_runs_own_values_come_before_its_presets(tmp_path):
    flow = finetune.instruct
    assert flow.validate_parameters({"preset": "dolly", "lora_rank": 16})["lora_rank"] == 16
    form = {name: field.default for name, field in flow.form.model_fields.items() if not field.is_required()}
    filled = flow.validate_parameters(form | {"preset": "dolly", "gpus": 4})
    assert filled["gpus"] == 4
    assert filled["lora_rank"] == 0
    assert filled["lr"] == 1e-5
    with pytest.raises(InputError, match='Did you mean "dolly"'):
        flow.validate_parameters({"preset": "doly"})
    with pytest.raises(InputError, match="is for predict/batch, not finetune/instruct"):
        flow.validate_parameters({"preset": "sample-answers"})


def dolly_rows():
    return [{"instruction": "Turn round.", "context": r["prompt"], "response": r["completion"]} for r in make_pairs(80)]


@pytest.mark.sharded
@pytest.mark.deepspeed
def test_dolly_on_a_tiny_pythia(api, store, tmp_path):
    write_rows(tmp_path / "rows.jsonl", dolly_rows())
    model = make_language_model(tmp_path / "pythia", "gpt_neox", max_position_embeddings=1024)
    values = {"model": model, "data": tmp_path / "rows.jsonl", "gpus": 0, "processes": 2, "max_new_tokens": 4}
    result = cli("run", "dolly", *params(values | {"precision": "fp32"}), "--json").json
    assert result["training"]["strategy"] == "zero3"
    assert result["training"]["world_size"] == 2
    assert loss(result) < loss(result, "baseline")


def test_flashcards_on_a_tiny_llama(instruct, tmp_path):
    rows = [{"instruction": r["instruction"], "input": r["context"], "output": r["response"]} for r in dolly_rows()]
    write_rows(tmp_path / "rows.jsonl", rows)
    result = instruct(
        preset="llama2-flashcards", data=str(tmp_path / "rows.jsonl"), validation_data=None, max_steps=None
    )
    rows = result["dataset"]["rows"]
    assert result["training"]["steps"] == 10
    assert result["metrics"]["validation"]["rows"] == rows["validation"]
    assert rows["train"] + rows["validation"] == len(dolly_rows())
    assert rows["validation"] == 17
    assert loss(result) < loss(result, "baseline")
