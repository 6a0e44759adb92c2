"""What every target must do. Each backend's tests inherit this, and supply `site`, `target` and `assert_idle`."""

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path

from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import Cancelling

from tests.support.bench import Bench, assert_same_steps, history
from tests.support.drills import checkpoint_step
from tests.support.language import make_pairs
from tests.support.processes import params, wait_for
from tests.support.samples import write_rows

_seeds = itertools.count(1000)
SAMPLING = {"max_train_rows": 200, "max_eval_rows": 4}
RECIPE = {"max_steps": 10, "batch_size": 4, "lora_rank": 4, "lr": 1e-3, "precision": "fp32", "dropout": 0}


def flashcards(folder):
    """The real ones where they are at hand."""
    if real := os.environ.get("FINETUNE_TEST_DATA"):
        return Path(real, "instruct/medical_flashcards_3396.jsonl")
    rows = [{"instruction": "Turn round.", "input": r["prompt"], "output": r["completion"]} for r in make_pairs(30)]
    write_rows(folder / "cards.jsonl", rows)
    return folder / "cards.jsonl"


def own_work(data, model, **changes):
    """Parameters of `finetune/instruct` that no other test has used."""
    return {"data": data, "model": model, "seed": next(_seeds), "max_new_tokens": 4} | SAMPLING | RECIPE | changes


def assert_trained_as_one_process(site, result, work, folder):
    bench = Bench(folder)
    dataset = bench.dataset(work["data"], task=None, **SAMPLING)
    recipe = {name: work[name] for name in (*RECIPE, "seed")}
    alone = bench.train(dataset, work["model"], max_length=None, **recipe)
    stored = site.store.load(f"models/{result['model']['id']}")
    assert_same_steps(replace(stored, uri=site.store.fetch(stored, bench.scratch())), history(alone)["steps"])


def log_of_attempt(site, run_id, attempt):
    """A local run has one, and does not announce it."""
    before, *remote = re.split(r"\nAttempt \d+: ", site.logs(run_id))
    return "".join((remote or [before])[attempt : attempt + 1])


def wait_for_steps(site, run_id, attempt=0, text="\nfine-tune: step"):
    def log():
        run = site.api.read_flow_run(run_id)
        assert not run.state.is_final(), f"{run.state}\n{site.logs(run_id)}"
        return log_of_attempt(site, run_id, attempt)

    wait_for(lambda: text in log(), "a step")


class TargetContract:
    backends = ()
    """Those that a suite stands for. Each registered backend must have one."""

    def test_the_self_test_runs_there(self, site, target, assert_idle):
        """Only the checks that depend on the target, since test_selftest.py makes them all."""
        asked = {name: value for name, value in target.items() if name != "target"} | {"checks": "collectives,resume"}

        done = site.cli("target", "test", target["target"], *params(asked), "--json")

        several = target.get("nodes", 1) > 1
        statuses = {each["name"]: each["status"] for each in done.json["checks"]}
        assert statuses == {"collectives": "passed" if several else "skipped", "resume": "passed"}
        assert done.err.index("price per hour") < done.err.index(
            "self-test" if target["target"] == "local" else "Attempt"
        )
        assert not site.store.backend.sizes("selftests")
        assert_idle()

    def test_a_run_is_the_same_experiment_resumes_after_a_cancel_and_is_cached(
        self, site, target, assert_idle, tmp_path, tiny_lm
    ):
        work = own_work(flashcards(tmp_path), tiny_lm)
        endless = site.start("finetune/instruct", **work | target | {"max_steps": 10**6})
        wait_for_steps(site, endless)
        site.api.set_flow_run_state(endless, Cancelling())
        assert site.finished(endless).state.is_cancelled()
        assert_idle()
        saved = checkpoint_step(site, "instruct", work | target | {"max_steps": 10**6})
        assert saved > 0
        assert site.errors(endless) == []
        assert f"Step {saved:,} is saved" in site.logs(endless)
        assert all(child.state.is_final() for child in site.children(endless))

        run_id = site.start("finetune/instruct", **work | target)
        result = site.result(run_id)

        assert_idle()
        assert site.artifacts(run_id)["progress-fine-tune"] == 100
        tasks = site.api.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run_id]}))
        assert {"download", "fine-tune", "evaluate"} <= {task.name for task in tasks}, "all are on the run's own page"
        assert result["training"]["world_size"] == (target.get("gpus") or 1) * target.get("nodes", 1)
        assert_trained_as_one_process(site, result, work, tmp_path)
        again = site.cli("run", "instruct", *params(work | target), "--json").json
        assert again["model"]["cached"]
        assert again["attempts"] == []
        assert again["metrics"] == result["metrics"]
