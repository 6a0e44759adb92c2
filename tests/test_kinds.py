"""What every kind of training must do. A kind is tested by being registered, and needs only a line in `SAMPLES`."""

import json
import signal
from pathlib import Path

import pytest
import torch
import transformers

from prefect_finetune.deployments.catalog import find_deployment
from prefect_finetune.errors import Interrupted
from prefect_finetune.kinds import REGISTRY, kind_of
from prefect_finetune.launch import run_engine
from tests.support.bench import assert_same_steps, history, run_here, signal_ranks_at, weights
from tests.support.kinds import SAMPLES
from tests.support.samples import write_rows

pytestmark = pytest.mark.parametrize("task", [parts.task for parts in REGISTRY])


@pytest.fixture
def base(task, request):
    return request.getfixturevalue(SAMPLES[task].base)


@pytest.fixture
def rows(task, tmp_path):
    for seed, (split, count) in enumerate({"train": 45, "validation": 30}.items()):
        write_rows(tmp_path / f"rows/{split}.jsonl", SAMPLES[task].rows(count, seed))
    return tmp_path / "rows"


def test_two_processes_that_are_stopped_and_resumed_give_the_weights_of_one(task, bench, rows, base):
    dataset, recipe = bench.dataset(rows, task=None), {"max_steps": 24, "dropout": 0, "tokens": 150}
    assert kind_of(dataset.info.task) is kind_of(task), "its layout is not recognised"
    with pytest.raises(Interrupted):
        run_engine(bench.train_job(dataset, base, ranks=2, **recipe), signal_ranks_at(3, signal.SIGTERM))

    resumed, alone = bench.train(dataset, base, **recipe), bench.train(dataset, base, **recipe)

    assert 3 <= resumed.details["training"]["resumed_from_step"] < 24
    assert_same_steps(resumed, history(alone)["steps"])
    torch.testing.assert_close(weights(resumed), weights(alone), atol=2e-3, rtol=0)


def test_cache_gate_sweep_report_predictions_and_stock_loading(task, api, store, rows, base, tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_finetune.tasks.engine.run_engine", run_here)
    train, kind, metric = find_deployment(f"finetune/{task}").flow, kind_of(task), SAMPLES[task].metric
    values = {"data": str(rows), "model": str(base), "gpus": 0, "precision": "fp32", "lr": 3e-3} | SAMPLES[task].options

    good, poor = (train(**values, max_steps=steps, promote="best", promote_metric=metric) for steps in (40, 1))

    assert (good["promotion"]["outcome"], poor["promotion"]["outcome"]) == ("promoted", "rejected")
    score, (low, high) = good["metrics"]["validation"][metric], good["intervals"]["validation"][metric]
    assert low <= score <= high
    assert poor["promotion"]["rival_score"] == pytest.approx(score)
    page = Path(good["report"]).read_text()
    assert all(text in page for text in (metric, f"{score:.3f}", kind.baseline_title, "data:image/png"))

    sweep = find_deployment("sweep").flow(**values, deployment=task, metric=metric, grid={"max_steps": [1, 40]})
    assert [trial["status"] for trial in sweep["trials"]] == ["cached", "cached"]
    assert sweep["best"] == good["model"]["id"]

    generation = {"max_new_tokens": 4} if kind.generates else {}
    generation |= {"text_columns": "positive"} if task == "embeddings" else {}
    unseen, output = str(rows / "validation.jsonl"), tmp_path / "out.jsonl"
    find_deployment("predict").flow(model="@best", data=unseen, output=str(output), gpus=0, **generation)
    predicted = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["model_id"] for row in predicted if row["prediction"] is not None] == [good["model"]["id"]] * 30

    auto_class = getattr(transformers, SAMPLES[task].auto_class)
    _, loaded = auto_class.from_pretrained(good["model"]["uri"], output_loading_info=True)
    assert not any(loaded.values())
    exec(kind.usage(), names := {"PATH": good["model"]["uri"]})
    if isinstance(names["model"], transformers.Pipeline):
        assert names["model"]("red cat", **generation)


def test_an_adapter_is_checked_trained_scored_and_merged(task, bench, rows, base):
    dataset, scoring = bench.dataset(rows, task=None), {"max_new_tokens": 3} if kind_of(task).generates else {}
    workload = bench.check(dataset, base, lora_rank=2)
    adapter = bench.train(dataset, base, lora_rank=2, max_steps=6, lr=1e-2)

    merged = bench.merge(adapter)

    assert workload.untraced_because is None
    if task != "preference":  # whose scores need a model's base
        found = (
            bench.evaluate(dataset, each, **scoring).details["metrics"]["validation"] for each in (adapter, merged)
        )
        assert next(found) == pytest.approx(next(found), abs=1e-4)


@pytest.mark.sharded
@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("zero3", marks=pytest.mark.deepspeed)])
def test_sharding_changes_no_step_and_no_score(task, bench, rows, base, strategy):
    dataset, recipe = bench.dataset(rows, task=None), {"max_steps": 6, "dropout": 0, "tokens": 40}
    scoring = {"max_new_tokens": 3} if kind_of(task).generates else {}
    model = bench.train(dataset, base, ranks=2, strategy=strategy, **recipe)
    assert_same_steps(model, history(bench.train(dataset, base, **recipe))["steps"])
    shared, alone = (
        bench.evaluate(dataset, model, **scoring | each) for each in ({"ranks": 2, "strategy": "fsdp"}, {})
    )
    assert shared.details["metrics"]["validation"] == pytest.approx(alone.details["metrics"]["validation"], abs=1e-4)
