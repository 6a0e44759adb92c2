"""Interrupted training continues where it was, and ends as if nothing had happened."""

import json
import os
import re
import shutil
import signal
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from prefect_finetune.engine.saving import Checkpointer
from prefect_finetune.engine.state import TrainingState
from prefect_finetune.errors import FinetuneError, Interrupted, StoreError
from prefect_finetune.launch import engine
from prefect_finetune.launch.engine import run_engine
from prefect_finetune.spec.jobs import Progress
from prefect_finetune.store.checkpoints import Checkpoints
from tests.support.bench import Bench, history, signal_ranks_at, weights
from tests.support.samples import make_data

# 40 steps an epoch, with the model's own dropout. The listener trails the engine by a few steps at most.
RECIPE = {"epochs": 3, "batch_size": 4, "checkpoint_steps": 7}
pytestmark = pytest.mark.xdist_group("resume")


def checkpoints(bench):
    return sorted(manifest.parent for manifest in Path(bench.store.uri).glob("checkpoints/*/*/manifest.json"))


def step_of(checkpoint):
    return int(checkpoint.name.partition("-")[0])


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"), train=160)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, rows, tiny_model):
    bench = Bench(tmp_path_factory.mktemp("unbroken"))
    return bench.train(bench.dataset(rows), tiny_model, ranks=2, **RECIPE)


@pytest.fixture(scope="module")
def killed_store(tmp_path_factory, rows, tiny_model):
    bench = Bench(tmp_path_factory.mktemp("killed"))
    job = bench.train_job(bench.dataset(rows), tiny_model, ranks=2, **RECIPE)
    with pytest.raises(FinetuneError, match="SIGKILL"):
        run_engine(job, signal_ranks_at(52, signal.SIGKILL, saved=49))
    assert 40 < step_of(checkpoints(bench)[-2]) < step_of(checkpoints(bench)[-1]) < 80, "killed in the second epoch"
    assert bench.store.backend.folders("models") == []
    return bench.store.uri


@pytest.fixture
def killed(bench, killed_store):
    shutil.copytree(killed_store, bench.store.uri)
    return bench


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(killed, rows, tiny_model, unbroken):
    newest = step_of(checkpoints(killed)[-1])
    model = killed.train(killed.dataset(rows), tiny_model, ranks=2, **RECIPE)

    assert model.details["training"]["resumed_from_step"] == newest
    assert [event.done for event in killed.events if isinstance(event, Progress)] == list(range(newest + 1, 121))
    torch.testing.assert_close(weights(model), weights(unbroken), rtol=0, atol=0)
    assert history(model) == history(unbroken)
    assert checkpoints(killed) == []


def test_it_resumes_on_another_number_of_processes(killed, rows, tiny_model, unbroken):
    newest = step_of(checkpoints(killed)[-1])
    model = killed.train(killed.dataset(rows), tiny_model, ranks=1, **RECIPE)

    steps, expected = history(model)["steps"], history(unbroken)["steps"]
    assert model.details["training"]["resumed_from_step"] == newest
    assert steps[:newest] == expected[:newest]
    assert [step["lr"] for step in steps] == [step["lr"] for step in expected]
    assert history(model)["epochs"][-1]["scores"]["validation"]["accuracy"] == 1


def test_a_truncated_checkpoint_gives_way_to_the_one_before(killed, rows, tiny_model):
    *_, older, newest = checkpoints(killed)
    os.truncate(newest / "rank-1-0.safetensors", 100)

    model = killed.train(killed.dataset(rows), tiny_model, **RECIPE)

    assert model.details["training"]["resumed_from_step"] == step_of(older)
    assert f"The checkpoint of step {step_of(newest)} is unusable" in killed.notes
    assert "falling back" in killed.notes


def test_sigterm_saves_the_step_in_hand(bench, rows, tiny_model):
    job = bench.train_job(bench.dataset(rows), tiny_model, ranks=2, max_steps=100_000)
    with pytest.raises(Interrupted, match="Stopped after step") as stopped:
        run_engine(job, signal_ranks_at(5, signal.SIGTERM))
    (checkpoint,) = checkpoints(bench)
    assert f"after step {step_of(checkpoint)} of" in str(stopped.value)


def test_a_listener_that_keeps_failing_does_not_cost_the_checkpoint(bench, rows, tiny_model):
    steps = []

    def listen(event):
        steps.extend([event.done] if isinstance(event, Progress) and event.unit == "step" else [])
        if steps:
            raise StoreError("No.")

    with pytest.raises(StoreError, match="No"):
        run_engine(bench.train_job(bench.dataset(rows), tiny_model, max_steps=100_000), listen)
    assert [step_of(checkpoint) for checkpoint in checkpoints(bench)] == steps[-1:]


def test_a_ctrl_c_that_finds_the_launcher_in_a_finaliser_is_not_lost(bench, rows, tiny_model, request):
    job = bench.train_job(bench.dataset(rows), tiny_model, max_steps=2000)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background process ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    class Pressing:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def listen(event):
        if isinstance(event, Progress) and event.done == 2:
            Pressing()

    with pytest.raises(KeyboardInterrupt):
        run_engine(job, listen)

    assert Checkpoints(bench.store, job.key).newest_step() >= 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_checkpoints_come_on_a_timer_by_default(bench, data, tiny_model):
    job = bench.train_job(bench.dataset(data), tiny_model, max_steps=4)
    bench.run(job)
    assert "Saved a checkpoint" not in bench.notes

    bench.run(
        job.model_copy(update={"checkpointing": job.checkpointing.model_copy(update={"checkpoint_seconds": 1e-9})})
    )
    assert bench.notes.count("Saved a checkpoint") == 3


def test_the_default_timer_stretches_where_saving_is_slow(bench, data, tiny_model, monkeypatch):
    clock, write = [0], TrainingState.write

    def write_in_a_minute(state, folder):
        clock[0] += 60
        write(state, folder)

    def take_100_seconds(event):
        clock[0] += 100 * (isinstance(event, Progress) and event.unit == "step")

    monkeypatch.setattr("prefect_finetune.engine.saving.time", Mock(monotonic=lambda: clock[0]))
    monkeypatch.setattr(TrainingState, "write", write_in_a_minute)
    monkeypatch.setattr(Checkpointer, "finish", lambda self, wait=True, finish=Checkpointer.finish: finish(self))
    job = bench.train_job(bench.dataset(data), tiny_model, max_steps=20)
    bench.run(job, lambda event: (take_100_seconds(event), bench.events.append(event)))
    assert re.findall(r"Saved a checkpoint at step (\d+)", bench.notes) == ["4", "17"]


def test_a_stop_waits_for_a_checkpoint_as_long_as_the_last_one_took(bench, rows, tiny_model, monkeypatch):
    def stop_after_a_checkpoint(event):
        if "Saved a checkpoint" in getattr(event, "message", ""):
            raise Interrupted("Stop.")

    asked = []
    monkeypatch.setattr(engine, "stop_seconds", lambda seconds: asked.append(seconds) or 120)
    job = bench.train_job(bench.dataset(rows), tiny_model, max_steps=100_000, checkpoint_steps=5)
    job = job.model_copy(update={"hardware": job.hardware.model_copy(update={"save_seconds": 500})})
    with pytest.raises(Interrupted):
        run_engine(job, stop_after_a_checkpoint)
    assert asked[0] == 500 > asked[-1] > 0, "the plan's estimate at first, and then what was measured"
    monkeypatch.undo()
    assert [engine.stop_seconds(seconds) for seconds in (0, 284, 10_000)] == [120, 972, 1800]


def test_training_goes_on_while_a_checkpoint_is_uploaded(bench, data, tiny_model, monkeypatch):
    later, upload, stored = threading.Event(), Checkpoints.upload, []

    def slowly(checkpoints, step, folder):
        assert later.wait(60), "training waited for the upload"
        stored.append((step, len(json.loads((folder / "position.json").read_text())["steps"])))
        return upload(checkpoints, step, folder)

    monkeypatch.setattr(Checkpoints, "upload", slowly)
    job = bench.train_job(bench.dataset(data), tiny_model, max_steps=9, checkpoint_steps=4)
    bench.run(job, lambda event: isinstance(event, Progress) and event.done == 7 and later.set())
    assert stored == [(4, 4), (8, 8)]
    assert checkpoints(bench) == []


def test_an_upload_that_fails_stops_the_run(bench, data, tiny_model, monkeypatch):
    def refuse(*_, **__):
        raise StoreError("No.")

    monkeypatch.setattr(Checkpoints, "upload", refuse)
    with pytest.raises(StoreError, match="No"):
        bench.train(bench.dataset(data), tiny_model, max_steps=100_000, checkpoint_steps=2)
