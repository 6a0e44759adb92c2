"""Runs on ECS that are interrupted while they train."""

import re
import time

import pytest
from prefect.states import Cancelling

from tests.support.drills import attempts_of, checkpoint_step, child_of, log_of, training_task
from tests.support.processes import params, running, wait_for

pytestmark = [pytest.mark.ecs, pytest.mark.xdist_group("ecs faults")]

LONG = {"max_steps": 800, "batch_size": 4}
ENDLESS = {"max_steps": 1_000_000, "batch_size": 4}


def newest_checkpoint(site, task):
    return checkpoint_step(site, child_of(site, task).parameters["order"])


def last_step_seen(site, task):
    return int(re.findall(r"fine-tune: step ([\d,]+) of", log_of(site, task))[-1].replace(",", ""))


def test_a_spot_notice_a_signal_a_kill_and_a_cancel(site, cloud, job):
    """One run meets them all, since starting an attempt takes longer than any of them."""
    run_id = site.start(**job | ENDLESS | {"checkpoint_seconds": 1})

    def resumed_from(task):
        return int(re.search(r"Resuming from the checkpoint of step (\d+)", log_of(site, task))[1])

    def stopped_at(task):
        return int(re.findall(r"Saved a checkpoint at step (\d+)", log_of(site, task))[-1])

    (noticed := training_task(site, cloud)).has_notice = True
    (signalled := training_task(site, cloud, 1)).container.process.terminate()
    killed = training_task(site, cloud, 2, "Saved a checkpoint")
    killed.sends_events = False
    killed.container.kill()
    cancelled = training_task(site, cloud, 3)
    site.api.set_flow_run_state(run_id, Cancelling())

    assert site.finished(run_id).state.is_cancelled()
    wait_for(lambda: child_of(site, cancelled).state.is_cancelled() and not cancelled.alive, "the task's end")
    assert [row["ended"] for row in attempts_of(site, run_id)][:3] == ["MachineLost"] * 3
    assert attempts_of(site, run_id)[0]["reason"] == "AWS gave notice that it will take the machine away."
    assert last_step_seen(site, noticed) <= stopped_at(noticed) == resumed_from(signalled), "no step is lost"
    assert last_step_seen(site, signalled) <= stopped_at(signalled) == resumed_from(killed)
    assert resumed_from(killed) < stopped_at(killed) <= resumed_from(cancelled)
    assert newest_checkpoint(site, cancelled) >= last_step_seen(site, cancelled)


def test_an_orphan_stops_by_itself_and_a_retry_resumes_up_to_its_cost_cap(site, cloud, job, tmp_path):
    values = params(job | ENDLESS | {"spot": "never"})
    with running(["prefect-finetune", "run", "glue", *values], tmp_path / "log", **site.settings) as coordinator:
        orphan = training_task(site, cloud)
        coordinator.kill()
    wait_for(lambda: not orphan.alive, "the orphan's end")
    saved = newest_checkpoint(site, orphan)
    assert (orphan.stop_reason, saved >= last_step_seen(site, orphan)) == (None, True)
    assert child_of(site, orphan).state.message.startswith("The job stopped.")

    # At $6 an hour, the idle time is $1.80, and the other 10 cents are a minute.
    done = site.cli("run", "glue", *values, "-p", "max_cost=1.9")

    _, retry = cloud.tasks
    assert f"Resuming from the checkpoint of step {saved}." in log_of(site, retry)
    assert (step := newest_checkpoint(site, retry)) > saved
    assert done.status == 1
    assert re.search(rf"Error: Stopped by max_cost=1.9 after .* about \$1.9\d\. .* from step {step:,}\.", done.err)


@pytest.mark.slow
def test_the_run_outlasts_an_s3_outage(site, cloud, job, outage):
    run_id = site.start(checkpoint_steps=100, **job | LONG)
    training_task(site, cloud)

    outage.on, began = True, time.monotonic()
    try:
        # Longer than botocore's own retries, and than the silence that means death.
        wait_for(lambda: time.monotonic() - began > 35, "the outage's end")
    finally:
        outage.on = False

    result = site.result(run_id)
    assert any("checkpoints" in path for path in outage.refusals)
    assert [attempt["ended"] for attempt in result["attempts"]] == ["Completed"]
