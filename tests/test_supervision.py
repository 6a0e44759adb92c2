"""What follows each kind of failure, and what the attempts cost."""

import itertools
import threading

import pytest

from prefect_finetune import errors
from prefect_finetune.blocks import LocalTarget
from prefect_finetune.engine.__main__ import describe
from prefect_finetune.errors import InputError, LimitReached, MachineLost, NoCapacity, OutOfMemory
from prefect_finetune.remote.retries import RetryPolicy
from prefect_finetune.spec.jobs import Channel
from prefect_finetune.spec.parameters import Budget, Compute
from prefect_finetune.spec.plans import Attempt
from prefect_finetune.store import open_store
from prefect_finetune.store.heartbeat import Heartbeat
from prefect_finetune.targets.ecs.job import OUR_REASON, EcsJob, why_stopped
from tests.support.bench import run_here
from tests.support.offers import ON_DEMAND, SPOT
from tests.support.processes import cli, params, wait_for


class Run:
    def __init__(self, **budget):
        self.policy = RetryPolicy(
            Compute(gpus=2), Budget(**budget), [SPOT, ON_DEMAND], 600, longest_row=128, batch_size=16
        )
        self.upcoming = self.policy.first()

    def fails(self, kind, **facts):
        offer, tokens = self.upcoming.offer, self.upcoming.micro_batch_tokens
        self.policy.attempts.append(Attempt(offer=offer, micro_batch_tokens=tokens, ended=kind.__name__, **facts))
        self.upcoming = self.policy.after(kind("It failed."))
        return self.upcoming


@pytest.mark.parametrize(
    "kind", ["InputError", "NonFiniteLoss", "EngineCrash", "DamagedArtifact", "TargetError", "Cancelled", "DiskFull"]
)
def test_what_would_fail_again_stops_at_once(kind):
    with pytest.raises(getattr(errors, kind), match=r"^It failed\.$"):
        Run().fails(getattr(errors, kind))


def test_a_lost_machine_resumes_for_as_long_as_checkpoints_advance():
    run = Run()
    for step in (100, 100, 100, 200, 300, 400, 400, 400):
        assert run.fails(MachineLost, checkpoint_step=step).offer == SPOT
    with pytest.raises(MachineLost, match="3 losses in a row without a new checkpoint"):
        run.fails(MachineLost, checkpoint_step=400)


def test_a_stored_model_is_progress_though_its_checkpoints_are_gone():
    run = Run()
    for _ in range(3):
        run.fails(MachineLost, checkpoint_step=400, stored=["dataset"])
    for _ in range(3):
        assert "only scoring is left" in run.fails(MachineLost, stored=["dataset", "model"]).reason
    with pytest.raises(MachineLost, match=r"3 losses in a row while scoring\. The model is stored"):
        run.fails(MachineLost, stored=["dataset", "model"])


def test_a_run_that_loses_its_machine_before_and_after_training_finishes(glue, monkeypatch):
    losses = ["train", "train", "evaluate", "evaluate"]

    def spot_machine(job, *arguments):
        if losses[:1] == [job.kind]:
            raise MachineLost(f"It was taken away in {losses.pop(0)}.")
        return run_here(job, *arguments)

    monkeypatch.setattr("prefect_finetune.tasks.engine.run_engine", spot_machine)
    assert ["model" in attempt["stored"] for attempt in glue()["attempts"][:4]] == [False, False, True, True]


def test_no_capacity_moves_on_and_waits_out_the_deadline_on_the_last_offer():
    run = Run()
    assert (run.fails(NoCapacity, waited=5).offer, run.upcoming.delay) == (ON_DEMAND, 0)
    assert [run.fails(NoCapacity, waited=5).delay for _ in range(4)] == [120] * 4
    with pytest.raises(NoCapacity, match=r"tried g5.12xlarge \(spot\), g5.12xlarge"):
        run.fails(NoCapacity, waited=5)
    assert run.policy.spend.estimated_dollars == 0


def test_out_of_memory_halves_what_a_rank_really_holds_down_to_one_row():
    run = Run()  # 8 rows of 128 tokens on each GPU, far below the default budget
    assert [run.fails(OutOfMemory).micro_batch_tokens for _ in range(3)] == [512, 256, 128]
    with pytest.raises(OutOfMemory, match="Lower max_length"):
        run.fails(OutOfMemory)


def test_the_cost_cap_counts_every_attempt_and_its_idle_time():
    run = Run(max_cost=10)
    assert run.policy.seconds_allowed(SPOT) == 4.5 * 3600
    run.fails(MachineLost, seconds=3600, checkpoint_step=5)  # $2, and $1 idle
    run.fails(NoCapacity, waited=600)
    assert run.policy.seconds_allowed(ON_DEMAND) == pytest.approx((10 - 3 - 3) / 6 * 3600)
    run.fails(OutOfMemory, seconds=600)  # $1, and $3 idle; the next attempt finds the machine up
    assert run.policy.seconds_allowed(ON_DEMAND) == pytest.approx(1800)
    with pytest.raises(LimitReached, match=r"max_cost=10 after 1:40:00 and about \$10.00. .* from step 9\."):
        run.fails(LimitReached, seconds=1800, checkpoint_step=9)
    assert run.policy.spend.gpu_seconds == 2 * 6000


def test_no_attempt_starts_that_the_caps_leave_nothing_for():
    with pytest.raises(LimitReached, match="max_cost=2"):
        Run(max_cost=2).fails(NoCapacity)
    run = Run(max_duration="1h30m")
    run.fails(MachineLost, seconds=5000)
    assert run.policy.seconds_allowed(SPOT) == 400
    with pytest.raises(LimitReached, match="max_duration=1h30m"):
        run.fails(MachineLost, seconds=400)


@pytest.mark.parametrize(
    ("code", "reason", "container", "kind"),
    [
        ("TerminationNotice", "Host EC2 (instance i-1) terminated.", {}, "MachineLost"),
        (None, "Host EC2 (instance i-1) stopped/terminated.", {}, "MachineLost"),
        ("SpotInterruption", "Your Spot Task was interrupted.", {"exitCode": 0}, "MachineLost"),
        ("EssentialContainerExited", "Essential container in task exited", {"exitCode": 137}, "MachineLost"),
        ("EssentialContainerExited", "", {"exitCode": 137, "reason": "OutOfMemoryError: killed"}, "OutOfMemory"),
        ("EssentialContainerExited", "Essential container in task exited", {"exitCode": 1}, "TargetError"),
        ("EssentialContainerExited", "Essential container in task exited", {"exitCode": 0}, None),
        ("TaskFailedToStart", "TaskFailedToStart: RESOURCE:GPU", {}, "NoCapacity"),
        ("TaskFailedToStart", "TaskFailedToStart: EMPTY CAPACITY PROVIDER", {}, "NoCapacity"),
        ("TaskFailedToStart", "Task failed to start", {"reason": "CannotPullContainerError: no"}, "TargetError"),
        ("TaskFailedToStart", "ResourceInitializationError: unable to pull secrets", {}, "TargetError"),
        ("UserInitiated", "Task stopped by user", {"exitCode": 0}, "Cancelled"),
        ("UserInitiated", OUR_REASON, {"exitCode": 143}, None),
    ],
)
def test_why_an_ecs_task_stopped(code, reason, container, kind):
    error = why_stopped({"stopCode": code, "stoppedReason": reason, "containers": [container]})
    assert (error and error.kind) == kind


def test_a_workers_refusal_is_read_for_its_cause():
    machines = EcsJob(None, "cluster", "token")
    assert isinstance(machines.start_error("RuntimeError('Failed to run ECS task: RESOURCE:MEMORY')"), NoCapacity)
    assert isinstance(machines.start_error("AccessDeniedException: iam:PassRole"), errors.TargetError)


def test_the_engine_recognises_running_out_of_memory():
    import torch

    with pytest.raises(RuntimeError) as start_error:
        torch.empty(2**60, dtype=torch.uint8)
    assert describe(start_error.value).kind == "OutOfMemory"
    assert describe(torch.OutOfMemoryError("CUDA out of memory.")).kind == "OutOfMemory"
    assert describe(KeyError("bug")).kind == "EngineCrash"


def test_each_side_notices_the_others_silence(tmp_path):
    store, channel = open_store(str(tmp_path)), Channel(folder="jobs/a", token="t", silence_seconds=1)
    looks, enough = itertools.count(), threading.Event()
    with Heartbeat(store, channel, "coordinator", lambda _: next(looks) > 30 and enough.set()) as coordinator:
        enough.wait()
        assert not coordinator.silent, "a job that has not started is not dead"
        with Heartbeat(store, channel, "job") as job:
            coordinator.record["stop"] = "Enough."
            wait_for(lambda: job.received.get("stop") and coordinator.received, "the news")
        wait_for(lambda: coordinator.silent, "the job's silence")
        with Heartbeat(store, channel.model_copy(update={"token": "older"}), "job") as replaced:
            wait_for(lambda: replaced.silent, "a replaced job to give up")


def test_out_of_memory_keeps_the_global_batch(glue, monkeypatch):
    recipe = {"dropout": 0, "precision": "fp32", "lr": 1e-3, "max_length": 16}
    roomy = glue(**recipe)

    def small_device(job, *arguments):
        if job.kind != "check" and job.hardware.micro_batch_tokens > 100:
            raise OutOfMemory("The engine ran out of memory.")
        return run_here(job, *arguments)

    monkeypatch.setattr("prefect_finetune.tasks.engine.run_engine", small_device)
    tight = glue(refresh=True, **recipe)

    assert [attempt["micro_batch_tokens"] for attempt in tight["attempts"]] == [8192, 128, 64]
    assert tight["metrics"]["validation"] == pytest.approx(roomy["metrics"]["validation"], abs=1e-5)


def test_a_later_attempt_does_not_refresh_what_an_earlier_one_finished(glue, monkeypatch):
    glue()
    kinds = []

    def scoring_fails_once(job, *arguments):
        kinds.append(job.kind)
        if kinds == ["train", "evaluate"]:
            raise OutOfMemory("The engine ran out of memory.")
        return run_here(job, *arguments)

    monkeypatch.setattr("prefect_finetune.tasks.engine.run_engine", scoring_fails_once)
    assert glue(refresh=True)["model"]["cached"] is False
    assert kinds == ["train", "evaluate", "evaluate"]


def test_max_duration_checkpoints_a_local_run_and_the_next_would_continue(api, store, data, tiny_model):
    values = params({"data": data, "model": tiny_model, "gpus": 0, "max_steps": 10**6, "batch_size": 1})
    done = cli("run", "glue", *values, "-p", "max_duration=15s")
    step = cli("plan", "glue", *values, "--json").json["resumes_from_step"]
    assert done.status == 1
    assert done.err.splitlines()[-1].startswith("Error: Stopped by max_duration=15s after")
    assert done.err.endswith(f"Run it again to continue from step {step:,}.\n")


def test_a_cost_cap_needs_a_price(glue):
    with pytest.raises(InputError, match=r"max_cost cannot be checked.*set price_per_hour"):
        glue(max_cost=1)
    LocalTarget(price_per_hour=3.6).save("priced")
    try:
        spend = glue(max_cost=1, target="priced")["spend"]
    finally:
        LocalTarget.delete("priced")
    assert spend["estimated_dollars"] == pytest.approx(spend["machine_seconds"] / 1000)
