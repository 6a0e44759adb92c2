"""Faults in the middle of training. Every remote target takes the same path, so one target stands for them all."""

import re
import time

import pytest
from prefect.states import Cancelling

from tests.support.contract import log_of_attempt, wait_for_steps
from tests.support.drills import attempts_of, checkpoint_step, child_of, run_of
from tests.support.processes import params, running, wait_for

pytestmark = [pytest.mark.ecs, pytest.mark.xdist_group("drills")]

ENDLESS = {"max_steps": 1_000_000, "batch_size": 4}


def last_number(pattern, log):
    return int(re.findall(pattern, log)[-1].replace(",", ""))


def resumed_from(log):
    return last_number(r"Resuming from the checkpoint of step (\d+)", log)


def last_step_seen(log):
    return last_number(r"fine-tune: step ([\d,]+) of", log)


def last_step_saved(log):
    return last_number(r"Saved a checkpoint at step (\d+)", log)


def test_a_spot_notice_a_signal_a_kill_a_store_outage_and_a_cancel(site, cloud, job, outage):
    """One run meets them all, since starting an attempt takes longer than most of them."""
    values = job | ENDLESS | {"checkpoint_seconds": 1}
    run_id = site.start(**values)

    def training(attempt, text="\nfine-tune: step"):
        wait_for_steps(site, run_id, attempt, text)
        return cloud.tasks[attempt]

    training(0).has_notice = True
    training(1).container.process.terminate()
    killed = training(2, "Saved a checkpoint")
    killed.sends_events = False
    killed.container.kill()

    survivor = training(3)
    with outage.under_way():
        time.sleep(35)  # longer than botocore's own retries, and than the silence that means death
    before = last_step_saved(site.logs(run_id))
    wait_for(lambda: last_step_saved(site.logs(run_id)) > before, "a checkpoint after the outage")
    assert any("checkpoints" in path for path in outage.refusals)
    assert survivor.alive

    site.api.set_flow_run_state(run_id, Cancelling())
    assert site.finished(run_id).state.is_cancelled()
    wait_for(lambda: child_of(site, survivor).state.is_final() and not survivor.alive, "the task's end")

    *lost, _ = attempts_of(site, run_id)
    assert [row["ended"] for row in lost] == ["MachineLost"] * 3
    assert lost[0]["reason"] == "AWS gave notice that it will take the machine away."
    noticed, signalled, killed, cancelled = (log_of_attempt(site, run_id, attempt) for attempt in range(4))
    assert last_step_seen(noticed) <= last_step_saved(noticed) == resumed_from(signalled), "no step is lost"
    assert last_step_seen(signalled) <= last_step_saved(signalled) == resumed_from(killed)
    assert resumed_from(killed) < last_step_saved(killed) <= resumed_from(cancelled)
    assert checkpoint_step(site, "glue", values) >= last_step_seen(cancelled)


def test_a_dead_coordinators_node_stops_and_a_retry_resumes_up_to_its_cost_cap(site, cloud, job, tmp_path):
    values = job | ENDLESS | {"spot": "never"}
    start = ["prefect-finetune", "run", "glue", *params(values)]
    with running(start, tmp_path / "log", **site.settings) as coordinator:
        (orphan,) = wait_for(lambda: list(cloud.tasks), "a task")
        dead_run = run_of(site, orphan)
        wait_for_steps(site, dead_run)
        coordinator.kill()
    wait_for(lambda: not orphan.alive, "the orphan's end")
    saved = checkpoint_step(site, "glue", values)
    assert orphan.stop_reason is None, "it stops by itself"
    assert saved >= last_step_seen(site.logs(dead_run))

    # At $6 an hour, the idle time is $1.80, and the other 5 cents are half a minute.
    done = site.cli(*start[1:], "-p", "max_cost=1.85")

    assert f"Resuming from the checkpoint of step {saved}." in done.err
    step = checkpoint_step(site, "glue", values)
    assert step > saved
    assert done.status == 1
    assert re.search(rf"Error: Stopped by max_cost=1.85 after .* about \$1.8\d\. .* from step {step:,}\.", done.err)
    assert site.finished(dead_run).state.is_crashed()
    assert child_of(site, orphan).state.is_final()
