"""`sweep/grid`."""

import logging
import signal
import threading
import time
from statistics import mean, stdev
from unittest.mock import PropertyMock

import psutil
import pytest

from prefect_finetune.coordinator import trials
from prefect_finetune.coordinator.form_flow import plan
from prefect_finetune.engine.session import Session
from prefect_finetune.errors import InputError, Interrupted, LimitReached
from prefect_finetune.flows import finetune
from prefect_finetune.flows import sweep as flows
from prefect_finetune.kinds.sweeps import SweepForm
from prefect_finetune.report.result import DatasetResult, RunResult
from prefect_finetune.spec.plans import Attempt, Offer
from prefect_finetune.store import open_store
from prefect_finetune.store.index import resolve
from tests.support.processes import params, process_tree, running, wait_for
from tests.support.samples import save


@pytest.fixture
def shared(glue, data, tiny_model):
    return {"data": str(data), "model": str(tiny_model), "gpus": 0}


@pytest.fixture
def sweep(shared):
    return lambda **values: flows.grid(**shared | {"max_steps": 4} | values)


def statuses(result):
    return [trial["status"] for trial in result["trials"]]


def test_a_failed_trial_ends_nothing_and_a_repeat_does_only_what_is_missing(sweep, shared, store, caplog):
    caplog.set_level(logging.INFO)
    result = sweep(grid="lr=1e-6,3e-3,1e30", seeds="1,2", concurrency=2, max_steps=25, tag="best")

    assert statuses(result) == ["trained", "trained", "failed"] * 2
    assert result["complete"] is False
    assert caplog.text.count("download: cache") == 1
    assert "not finite" in result["trials"][2]["error"]
    assert [(row["rank"], row["values"]["lr"]) for row in result["leaderboard"]] == [(1, 3e-3), (2, 1e-6), (None, 1e30)]
    for row in result["leaderboard"][:2]:
        own = [trial for trial in result["trials"] if trial["values"]["lr"] == row["values"]["lr"]]
        scores = [trial["metrics"]["validation"]["accuracy"] for trial in own]
        assert row["mean"] == pytest.approx(mean(scores))
        assert row["std"] == stdev(scores)
        assert row["seeds"] == 2
    assert resolve(open_store(str(store)), "best").id == result["leaderboard"][0]["best_model"]

    more = {"grid": {"lr": [3e-3]}, "seeds": [1, 2, 3], "max_steps": 25}
    assert [trial["cached"] for trial in plan(flows.grid, shared | more)["trials"]] == [True, True, False]
    assert statuses(sweep(**more)) == ["cached", "cached", "trained"]


def test_halving_stops_the_losers_and_resumes_the_others(shared, tmp_path, monkeypatch):
    values = shared | {"data": save(tmp_path / "rows.csv", lambda words: words[0]), "max_steps": 80, "dropout": 0}
    halving = values | {"deployment": "text", "grid": "lr=1e-6,3e-3,1e-7,3e-4", "search": "halving"}
    result = flows.grid(**halving)

    assert statuses(result) == ["stopped early", "trained", *["stopped early"] * 2]
    assert result["complete"]
    assert sorted(trial["stopped_at"]["step"] for trial in result["trials"] if not trial["model"]) == [20, 20, 40]
    winner = finetune.text(**values, lr=3e-3)
    assert winner["model"]["id"] == result["best"]
    assert winner["training"]["resumed_from_step"] == 40
    assert finetune.text(**values, lr=3e-3, refresh=True)["model"]["id"] == result["best"]

    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", None)
    assert statuses(flows.grid(**halving)) == ["stopped early", "cached", *["stopped early"] * 2]


def test_halving_compares_a_trial_that_is_past_its_pause_at_the_same_step(shared, tmp_path, monkeypatch):
    values = shared | {"data": save(tmp_path / "rows.csv", lambda words: words[0]), "max_steps": 80, "dropout": 0}
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Session, "stop_requested", PropertyMock(side_effect=[False] * 69 + [True]))
        finetune.text(**values, lr=3e-4)

    result = flows.grid(**values, deployment="text", grid="lr=3e-4,3e-3", search="halving")

    assert statuses(result) == ["stopped early", "trained"]
    assert result["trials"][0]["stopped_at"]["step"] == 40
    assert finetune.text(**values, lr=3e-4)["training"]["resumed_from_step"] == 70


def test_glue_tasks_are_ranked_apart_each_by_its_own_metric(sweep, real_glue):
    result = sweep(data=str(real_glue), tasks="cola,stsb", max_train_rows=32, max_eval_rows=16)
    found = [(row["rank"], row["values"]["task"], row["metric"]) for row in result["leaderboard"]]
    assert found == [(1, "cola", "matthews_correlation"), (1, "stsb", "pearson")]


def test_trials_keep_to_the_concurrency_and_together_to_the_cap(sweep, monkeypatch):
    """Each trial's machine is a stand-in that needs four dollars, and stops when its share is spent."""
    paid, at_once, most, lock = {}, set(), [], threading.Lock()

    def rented(run):
        seed = run.job.recipe.seed
        with lock:
            at_once.add(seed)
            most.append(len(at_once))
        wait_for(lambda: len(most) > 1, "a second trial beside the first", 60)
        time.sleep(0.5)
        dollars = min(run.budget.max_cost, (1 if seed == 1 else 4) - paid.get(seed, 0))
        paid[seed] = paid.get(seed, 0) + dollars
        run.attempts.append(Attempt(offer=Offer(instance="x", price=3600), micro_batch_tokens=1, seconds=dollars))
        at_once.remove(seed)
        if seed != 1 and paid[seed] < 4 - 1e-9:
            raise LimitReached("Stopped.", limit="max_cost")
        model, metrics = {"id": f"{seed:020x}", "uri": ""}, {"validation": {"accuracy": 1.0}}
        return RunResult(run="trial", dataset=DatasetResult.of(run.job.dataset), model=model, metrics=metrics)

    monkeypatch.setattr(flows, "finetune", rented)
    result = sweep(seeds="2,1,3,4", concurrency=2, max_cost=6)
    assert max(most) == 2
    assert sum(paid.values()) == pytest.approx(6) == result["spend"]["estimated_dollars"]
    assert "stopped" in statuses(result)

    paid.clear()
    assert statuses(sweep(seeds="2,1", concurrency=2, max_cost=6)) == ["trained"] * 2, "one goes on with what is left"


def test_trials_on_this_machine_get_gpus_of_their_own(sweep, monkeypatch):
    seen = []
    monkeypatch.setattr("prefect_finetune.targets.local.block.visible_gpus", lambda: dict.fromkeys("0123", "A100"))
    monkeypatch.setattr(trials._Pool, "run_all", lambda self, queue, free, paid=True: seen.append(free))
    with pytest.raises(InputError, match="3 trials of 2 GPUs each need more than this machine's 4"):
        sweep(seeds="1,2,3", gpus=2, concurrency=3)
    with pytest.raises(LimitReached):
        sweep(seeds="1,2,3", gpus=2, concurrency=2)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in seen[-1]] == ["0,1", "2,3"]


def test_ctrl_c_checkpoints_every_trial_and_leaves_no_process(glue, shared, store, tmp_path):
    glue()  # so that the check is cached
    values = shared | {"seeds": "1,2,3", "concurrency": 2, "max_steps": 1_000_000}
    with running(["prefect-finetune", "run", "sweep", *params(values)], log := tmp_path / "log") as process:
        wait_for(lambda: all(f"[seed={n}] fine-tune: step" in log.read_text() for n in (1, 2)), "two trials")
        started = process_tree(process.pid)
        process.send_signal(signal.SIGINT)
        assert process.wait(180) == 1
    assert psutil.wait_procs(started, timeout=10)[1] == []
    assert len(list(store.glob("checkpoints/*/*/manifest.json"))) == 2
    assert "seed=3" not in log.read_text()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "nothing to sweep over"),
        ({"grid": "lrr=1,2"}, 'Did you mean "lr"'),
        ({"grid": "gpus=1,2"}, "not a parameter that changes a model"),
        ({"grid": "lr"}, "write each parameter once"),
        ({"grid": "lr=1e-5,-1"}, "lr: -1 is not valid"),
        ({"grid": "lr=1e-5", "lr": 1}, "both set and swept"),
        ({"seeds": "1,1"}, "each only once"),
        ({"seeds": 1, "label_column": "y"}, "finetune/glue has no such parameter"),
        ({"seeds": 1, "deployment": "text"}, "data: a value is required"),
    ],
)
def test_a_mistake_in_any_trial_stops_the_sweep_before_the_first(values, message):
    with pytest.raises(InputError, match=message):
        SweepForm.parse(values)
