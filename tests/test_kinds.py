"""What every kind of training must do. A kind is tested by being registered, and needs only a line in `SAMPLES`."""

import json
import shutil
import signal
from pathlib import Path

import httpx
import mlflow
import pandas as pd
import pytest
import torch
import transformers

from prefect_finetune import api as finetune
from prefect_finetune.deployments.catalog import find_deployment
from prefect_finetune.engine.export import gguf
from prefect_finetune.errors import InputError, Interrupted
from prefect_finetune.kinds import REGISTRY, kind_of
from prefect_finetune.launch.engine import run_engine
from prefect_finetune.report.card import model_card
from tests.support import missing
from tests.support.bench import assert_same_steps, history, run_here, signal_ranks_at, weights
from tests.support.environment import STORE
from tests.support.kinds import SAMPLES, mlflow_registry
from tests.support.language import FACT_ROWS, make_small_smollm
from tests.support.samples import write_rows

TASKS = [parts.task for parts in REGISTRY]
TEXTS = ["the red cat", "green blue dog sat"]
_EXPORT_MARKS = {"gguf": [pytest.mark.llama, pytest.mark.xdist_group("llama")]}


@pytest.fixture(params=TASKS)
def task(request):
    return request.param


@pytest.fixture
def registry(tmp_path_factory):
    with mlflow_registry(tmp_path_factory.getbasetemp()) as uri:
        yield uri


@pytest.fixture
def base(task, request):
    return request.getfixturevalue(SAMPLES[task].base)


@pytest.fixture
def extras(task, request):
    return SAMPLES[task].extras(request.getfixturevalue)


@pytest.fixture
def sampled(task, extras):
    """What a recipe needs besides the usual, if the model learns from its own answers."""
    return extras and extras | {"max_new_tokens": 4, "samples": 4 if "rewards" in extras else None}


@pytest.fixture
def reading(task):
    """No file of prompts says by itself whether rewards or a teacher are meant."""
    return {"kind": task} if kind_of(task).judged_by else {}


@pytest.fixture
def rows(task, tmp_path):
    for seed, (split, count) in enumerate({"train": 45, "validation": 30}.items()):
        write_rows(tmp_path / f"rows/{split}.jsonl", SAMPLES[task].rows(count, seed))
    return tmp_path / "rows"


def test_two_processes_that_are_stopped_and_resumed_give_the_weights_of_one(task, bench, rows, base, reading, sampled):
    dataset = bench.dataset(rows, task=None, options=reading)
    recipe = {"max_steps": 24, "dropout": 0, "tokens": 150} | sampled
    assert kind_of(dataset.info.task) is kind_of(task), "its layout is not recognised"
    with pytest.raises(Interrupted):
        run_engine(bench.train_job(dataset, base, ranks=2, **recipe), signal_ranks_at(3, signal.SIGTERM))

    resumed, alone = bench.train(dataset, base, **recipe), bench.train(dataset, base, **recipe)

    assert 3 <= resumed.details["training"]["resumed_from_step"] < 24
    assert_same_steps(resumed, history(alone)["steps"])
    torch.testing.assert_close(weights(resumed), weights(alone), atol=2e-3, rtol=0)


def test_cache_gate_sweep_report_predictions_and_stock_loading(
    task, api, store, rows, base, extras, tmp_path, monkeypatch
):
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", run_here)
    train, kind, metric = find_deployment(f"finetune/{task}").flow, kind_of(task), SAMPLES[task].metric
    values = {"data": str(rows), "model": str(base), "gpus": 0, "precision": "fp32", "lr": 3e-3} | SAMPLES[task].options
    values |= {name: str(value) for name, value in extras.items()}

    good, poor = (train(**values, max_steps=steps, promote="best", promote_metric=metric) for steps in (40, 1))

    assert good["promotion"]["outcome"] == "promoted"
    assert poor["promotion"]["outcome"] == "rejected"
    score, (low, high) = good["metrics"]["validation"][metric], good["intervals"]["validation"][metric]
    assert low <= score <= high
    assert poor["promotion"]["rival_score"] == pytest.approx(score)
    page = Path(good["report"]).read_text()
    assert all(text in page for text in (metric, f"{score:.3f}", kind.baseline_title, "data:image/png"))

    sweep = find_deployment("sweep").flow(**values, deployment=task, metric=metric, grid={"max_steps": [1, 40]})
    assert [trial["status"] for trial in sweep["trials"]] == ["cached", "cached"]
    assert sweep["best"] == good["model"]["id"]

    generation = {"max_new_tokens": 4} if kind.generates else {}
    output = tmp_path / "out.jsonl"
    unseen = {"data": str(rows / "validation.jsonl"), "text_columns": SAMPLES[task].text_column}
    find_deployment("predict").flow(model="@best", output=str(output), gpus=0, **unseen, **generation)
    predicted = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["model_id"] for row in predicted if row["prediction"] is not None] == [good["model"]["id"]] * 30

    auto_class = getattr(transformers, SAMPLES[task].auto_class)
    _, loaded = auto_class.from_pretrained(good["model"]["uri"], output_loading_info=True)
    assert not any(loaded.values())
    exec(kind.usage(), names := {"PATH": good["model"]["uri"]})
    if isinstance(names["model"], transformers.Pipeline):
        assert names["model"]("red cat", **generation)


def _roughly(row):
    return json.loads(json.dumps(row), parse_float=lambda text: pytest.approx(float(text), abs=1e-5))


def test_an_adapter_is_checked_trained_scored_and_merged(task, bench, rows, base, reading, sampled, extras):
    kind = kind_of(task)
    dataset = bench.dataset(rows, task=None, options=reading)
    options = {"max_new_tokens": 3} if kind.generates else {}
    workload = bench.check(dataset, base, lora_rank=2, **sampled)
    adapter = bench.train(dataset, base, lora_rank=2, max_steps=6, lr=1e-2, **sampled)

    merged = bench.merge(adapter)

    assert workload.untraced_because is None
    records = [kind.question([text], [], None) for text in TEXTS]
    found, wanted = (
        [row["prediction"] for row in bench.predict(records, each, **options)] for each in (merged, adapter)
    )
    assert found == _roughly(wanted)
    options |= extras
    scores = bench.evaluate(dataset, adapter, **options).as_evaluation.metrics["validation"]
    if kind.depends_on_base(SAMPLES[task].metric):
        with pytest.raises(InputError, match="measured against a model's base"):
            bench.evaluate(dataset, merged, **options)
    else:
        assert bench.evaluate(dataset, merged, **options).as_evaluation.metrics["validation"] == pytest.approx(
            scores, abs=1e-4
        )


def test_try_serve_and_mlflow_answer_as_batch_prediction_does(
    task, bench, base, reading, sampled, registry, monkeypatch
):
    kind = kind_of(task)
    model = bench.train(
        bench.of_rows(SAMPLES[task].rows(40, 0), **reading), base, max_steps=30, lr=5e-3, lora_rank=4, **sampled
    )
    options = {"max_new_tokens": 6} if kind.generates else {}
    records = [kind.question([text], [], None) for text in TEXTS]
    wanted = [bench.predict([record], model, **options)[0] for record in records]
    monkeypatch.setenv(STORE, bench.store.uri)

    with finetune.try_model(model.id, finetune.Predicting(**options), gpus=0) as ask:
        for text, row in zip(TEXTS, wanted, strict=True):
            ask.history.clear()
            pieces = []
            found = ask(text, on_text=pieces.append)
            assert list(found) == list(row)
            assert found == _roughly(row)
            assert "".join(pieces).strip() == (row["prediction"].strip() if kind.generates else "")
            assert kind.generates or kind.describe_prediction(found, [])

    with finetune.serve(model.id, finetune.Predicting(**options), port=0, gpus=0) as url:
        answer = httpx.post(f"{url}/predict", json={"rows": records}, timeout=120).json()
    assert answer["model"] == model.id
    for found, row in zip(answer["rows"], wanted, strict=True):
        assert {name: found[name] for name in row} == _roughly(row)

    made = finetune.register(model.id, "ours", alias="live", mlflow_uri=registry)
    served = mlflow.pyfunc.load_model(made["uri"]).predict(pd.DataFrame(records), params=options or None)
    assert list(served["prediction"]) == [SAMPLES[task].as_served(row["prediction"]) for row in wanted]


@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=_EXPORT_MARKS.get(kind_of(task).export_format, ())) for task in TASKS]
)
def test_an_export_scores_as_its_model_does_or_the_card_names_another_way(
    task, here, base, reading, sampled, monkeypatch
):
    own_format = kind_of(task).export_format
    if own_format == "gguf":
        if not shutil.which("llama-server"):
            missing("needs llama.cpp")
        base = make_small_smollm(here.scratch())  # llama.cpp converts only tokenizers that it knows
        monkeypatch.setattr(gguf, "_require_known", lambda *_: None)  # it takes seconds, and has its own test
        if "teacher" in sampled:
            sampled["teacher"] = here.train(here.conversations(FACT_ROWS), base, max_steps=2, lr=1e-2)
    model = here.train(
        here.of_rows(SAMPLES[task].rows(12, 0), **reading), base, max_steps=6, lr=5e-3, lora_rank=4, **sampled
    )
    export = find_deployment("export").flow
    card = model_card(here.store, model)

    if own_format is None:
        with pytest.raises(InputError, match="has no export"):
            export(model=model.id)
        assert f"prefect-finetune register {model.id}" in card
        return
    scores = export(model=model.id, max_eval_rows=8)["export"]["scores"]
    assert f"prefect-finetune export {model.id} --format {own_format}" in card
    assert scores["rows"] == 8
    assert scores["rows_changed"] == 0
    assert scores["export"]["scores"] == pytest.approx(scores["original"]["scores"], abs=0.02)


@pytest.mark.sharded
@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("zero3", marks=pytest.mark.deepspeed)])
def test_sharding_changes_no_step_and_no_score(task, bench, rows, base, reading, sampled, extras, strategy):
    dataset = bench.dataset(rows, task=None, options=reading)
    recipe = {"max_steps": 6, "dropout": 0, "tokens": 40} | sampled
    scoring = ({"max_new_tokens": 3} if kind_of(task).generates else {}) | extras
    model = bench.train(dataset, base, ranks=2, strategy=strategy, **recipe)
    assert_same_steps(model, history(bench.train(dataset, base, **recipe))["steps"])
    shared, alone = (
        bench.evaluate(dataset, model, **scoring | each) for each in ({"ranks": 2, "strategy": "fsdp"}, {})
    )
    assert shared.details["metrics"]["validation"] == pytest.approx(alone.details["metrics"]["validation"], abs=1e-4)
