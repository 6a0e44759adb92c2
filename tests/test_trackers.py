"""Logging to a real MLflow store, to TensorBoard's files, and to Weights & Biases offline."""

import pytest

from prefect_finetune.errors import InputError
from prefect_finetune.spec.outcome import Tracking
from prefect_finetune.store import open_store
from tests.support.bench import history


@pytest.fixture
def mlflow_uri(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # the engine sets it, and here it shares this process
    return f"sqlite:///{tmp_path / 'mlflow.db'}"


def test_each_tracker_gets_the_recipe_the_steps_and_the_scores(glue, store, mlflow_uri, tmp_path, monkeypatch, caplog):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    tracked = {"track": "mlflow,tensorboard,wandb", "track_project": "tickets", "mlflow_uri": mlflow_uri}
    result = glue(max_steps=5, **tracked)
    losses = [step["loss"] for step in history(open_store(str(store)).load(f"models/{result['model']['id']}"))["steps"]]

    client = MlflowClient(mlflow_uri)
    (run,) = client.search_runs([client.get_experiment_by_name("tickets").experiment_id])
    assert run.info.run_name == result["run"]
    assert run.info.status == "FINISHED"
    assert run.data.params["lr"] == "2e-05"
    assert run.data.tags["model_id"] == result["model"]["id"]
    assert [each.value for each in client.get_metric_history(run.info.run_id, "train/loss")] == losses
    assert run.data.metrics["validation/accuracy"] == result["metrics"]["validation"]["accuracy"]

    board = EventAccumulator(str(store / "tensorboard" / "tickets" / result["run"])).Reload()
    assert [each.value for each in board.Scalars("train/loss")] == pytest.approx(losses)
    (offline,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"train/loss" in offline.read_bytes()

    assert glue(max_steps=5, **tracked)["model"]["cached"]
    assert "no training to log" in caplog.text


def test_a_tracker_that_fails_midway_costs_no_training(bench, data, tiny_model, monkeypatch):
    monkeypatch.setattr("accelerate.tracking.TensorBoardTracker.log", lambda *_, **__: 1 / 0)
    job = bench.train_job(bench.dataset(data), tiny_model, max_steps=3)
    assert len(history(bench.run(job.model_copy(update={"tracking": Tracking(track="tensorboard")})))["steps"]) == 3
    assert bench.notes.count("tensorboard failed (division by zero), so training goes on without it") == 1


def test_a_tracker_that_cannot_start_is_refused(glue, mlflow_uri):
    with pytest.raises(InputError, match="MLflow needs a place to log to"):
        glue(track="mlflow")
    with pytest.raises(InputError, match="mlflow could not start"):
        glue(track="mlflow", mlflow_uri="nonsense://x")
