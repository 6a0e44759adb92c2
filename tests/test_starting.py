"""What a run's jobs share: their imports and the models that they fetch, and what goes on beside them."""

import threading
import time
from pathlib import Path

import psutil
import pytest

from prefect_finetune.errors import InputError, Interrupted
from prefect_finetune.kinds.classify import baseline
from prefect_finetune.launch.engine import keeping_models, run_engine
from prefect_finetune.launch.forks import fork_server, forking_engines
from prefect_finetune.scores.progress import HeadStart, progress_listener, tell_progress
from prefect_finetune.spec.jobs import Progress
from prefect_finetune.store.checkpoints import Checkpoints
from prefect_finetune.store.folder import FolderBackend
from tests.support.bench import history, run_here
from tests.support.environment import EMULATE_GPUS
from tests.support.language import FACT_ROWS


def at_step(number, act):
    return lambda event: act() if isinstance(event, Progress) and event.done == number else None


def test_forked_jobs_give_what_fresh_ones_do_and_a_failure_costs_the_next_nothing(bench, tiny_lm, monkeypatch):
    monkeypatch.delenv("FINETUNE_TEST_FORK_SERVERS")  # so that the tests' own stands in for nothing
    dataset = bench.conversations(FACT_ROWS)
    job = bench.train_job(dataset, tiny_lm, max_steps=3)
    endless = bench.train_job(dataset, tiny_lm, max_steps=10**6, eval_steps=10**6)

    with forking_engines():
        forked = run_engine(job, bench.events.append)
        server = psutil.Process(fork_server.get()._running[0].pid)
        with pytest.raises(InputError, match="max_length"):
            run_engine(bench.train_job(dataset, tiny_lm, max_length=10**6), bench.events.append)
        with pytest.raises(Interrupted, match="Stopped after step"):
            run_engine(endless, at_step(2, server.terminate))
        assert Checkpoints(bench.store, endless.key).newest_step() >= 2
        with pytest.raises(Interrupted, match="SIGKILL"):
            run_engine(endless, lambda event: [each.kill() for each in server.children()])
        assert run_engine(job, bench.events.append)["id"] == forked["id"]
        assert server.is_running()

    assert not server.is_running()
    steps = [history(model)["steps"] for model in (bench.store.load(forked["path"]), bench.run(job))]
    assert [each["loss"] for each in steps[0]] == pytest.approx([each["loss"] for each in steps[1]], abs=1e-5)


def test_a_fork_ends_with_its_parent_and_the_next_job_gets_another(bench, tiny_lm):
    dataset = bench.conversations(FACT_ROWS)
    with forking_engines():
        endless = bench.train_job(dataset, tiny_lm, max_steps=10**6, eval_steps=10**6)
        with pytest.raises(Interrupted, match="SIGKILL"):
            run_engine(endless, at_step(2, lambda: fork_server.get()._running[0].kill()))
        assert run_engine(bench.train_job(dataset, tiny_lm, max_steps=1), bench.events.append)["id"]


def test_a_machine_fetches_a_stored_model_once(bench, tiny_lm, monkeypatch):
    dataset = bench.conversations(FACT_ROWS)
    first = bench.train(dataset, tiny_lm, max_steps=1)
    fetched = []
    download = FolderBackend.download
    monkeypatch.setattr(FolderBackend, "download", lambda *given: fetched.append(given[1]) or download(*given))

    with keeping_models() as variables, monkeypatch.context() as patch:
        ((name, folder),) = variables.items()
        patch.setenv(name, folder)
        bench.evaluate(dataset, bench.train(dataset, first, max_steps=1, lora_rank=2), answer_rows=0)

    assert fetched.count(f"{first.path}/model.safetensors") == 1
    assert not Path(folder).exists()


def test_the_baseline_is_fitted_once_and_while_a_gpu_trains(glue, monkeypatch):
    monkeypatch.setenv(EMULATE_GPUS, "true")
    fitted = threading.Event()
    fits = []
    fit = baseline._fit

    def counted(*given):
        fits.append(fit(*given))
        fitted.set()
        return fits[-1]

    def once_fitted(job, *rest):
        assert job.action != "train" or fitted.wait(120)
        return run_here(job, *rest)

    monkeypatch.setattr(baseline, "_fit", counted)
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", once_fitted)

    assert glue(gpus=1)["baseline"]["validation"]["accuracy"] > 0
    assert len(fits) == 1


def test_a_head_start_shows_its_progress_and_ends_once_it_is_not_wanted():
    heard = []

    def endless():
        while True:
            tell_progress(0.5, "fitting")
            time.sleep(0.01)

    def hear(*progress):
        heard.append(progress)
        begun.__exit__()

    token = progress_listener.set(hear)
    with HeadStart(endless) as begun:
        begun.wait()
    progress_listener.reset(token)

    assert heard[0] == (0.5, "fitting")
