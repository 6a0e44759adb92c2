"""What follows each kind of failure, and what the attempts cost."""

import pytest

from prefect_finetune import errors
from prefect_finetune.blocks import LocalTarget
from prefect_finetune.engine.__main__ import describe
from prefect_finetune.errors import InputError, LimitReached, MachineLost, NoCapacity, OutOfMemory
from prefect_finetune.launch.heartbeat import Heartbeat, Orders, Peer, Report
from prefect_finetune.nodes.retries import Retry, RetryPolicy
from prefect_finetune.spec.compute import Budget, Compute
from prefect_finetune.spec.jobs import Fallbacks
from prefect_finetune.spec.plans import Attempt, Layout
from prefect_finetune.store import open_store
from prefect_finetune.targets.ecs.task import OUR_REASON, EcsTask, why_stopped
from tests.support.bench import run_here
from tests.support.offers import ON_DEMAND, SPOT
from tests.support.processes import cli, params, wait_for


class Run:
    def __init__(self, **budget):
        self.policy = RetryPolicy(Compute(gpus=2), Budget(**budget), [SPOT, ON_DEMAND], 600)
        self.upcoming = Retry(SPOT, "")

    def ends(self, error_type, **facts):
        attempt = Attempt(offer=self.upcoming.offer, micro_batch_tokens=1, ended=error_type.__name__, **facts)
        self.policy.attempts.append(attempt)

    def fails(self, error_type, **facts):
        self.ends(error_type, **facts)
        self.upcoming = self.policy.after(error_type("It failed."), self.upcoming.offer)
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
        if losses[:1] == [job.action]:
            raise MachineLost(f"It was taken away in {losses.pop(0)}.")
        return run_here(job, *arguments)

    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", spot_machine)
    assert ["model" in attempt["stored"] for attempt in glue()["attempts"][:4]] == [False, False, True, True]


def test_no_capacity_moves_on_and_waits_out_the_deadline_on_the_last_offer():
    run = Run()
    assert run.fails(NoCapacity, waited=5).offer == ON_DEMAND
    assert run.upcoming.delay == 0
    assert [run.fails(NoCapacity, waited=5).delay for _ in range(4)] == [120] * 4
    with pytest.raises(NoCapacity, match=r"tried g5.12xlarge \(spot\), g5.12xlarge"):
        run.fails(NoCapacity, waited=5)
    assert run.policy.spend.estimated_dollars == 0


def test_the_cost_cap_counts_every_attempt_and_its_idle_time():
    run = Run(max_cost=10)
    assert run.policy.seconds_allowed(SPOT) == 4.5 * 3600
    run.fails(MachineLost, seconds=3600, checkpoint_step=5)  # $2, and $1 idle
    run.fails(NoCapacity, waited=600)
    assert run.policy.seconds_allowed(ON_DEMAND) == pytest.approx((10 - 3 - 3) / 6 * 3600)
    run.ends(OutOfMemory, seconds=600)  # $1, and $3 idle; the next attempt finds the machine up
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
    assert (error and error.name) == kind


def test_a_workers_refusal_is_read_for_its_cause():
    machines = EcsTask(None, "cluster", "token")
    assert isinstance(machines.start_error("RuntimeError('Failed to run ECS task: RESOURCE:MEMORY')"), NoCapacity)
    assert isinstance(machines.start_error("AccessDeniedException: iam:PassRole"), errors.TargetError)


def test_the_engine_recognises_running_out_of_memory():
    import torch

    with pytest.raises(RuntimeError) as start_error:
        torch.empty(2**60, dtype=torch.uint8)
    assert describe(start_error.value).name == "OutOfMemory"
    assert describe(torch.OutOfMemoryError("CUDA out of memory.")).name == "OutOfMemory"
    assert describe(KeyError("bug")).name == "EngineCrash"


def test_each_side_notices_the_others_silence(tmp_path):
    store = open_store(str(tmp_path))
    orders = Orders(target="lab", key="k", nodes=1, silence_seconds=1)
    of_the_node, of_the_coordinator = Peer("node", Report), Peer("orders", Orders)
    with Heartbeat(store, "orders", orders, [of_the_node], 1) as coordinator:
        with Heartbeat(store, "node", Report(host="a"), [of_the_coordinator], 1):
            coordinator.change(leave=True)
            wait_for(lambda: of_the_coordinator.latest and of_the_coordinator.latest.leave, "the news")
            wait_for(lambda: of_the_node.latest, "the node's report")
            assert not coordinator.is_silent(of_the_node)
        wait_for(lambda: coordinator.is_silent(of_the_node), "the node's silence")
    with Heartbeat(store, "node", Report(host="a"), [of_the_coordinator], 1) as node:
        wait_for(lambda: node.is_silent(of_the_coordinator), "the coordinator's silence")


@pytest.mark.parametrize("nodes_survive", [True, False])
def test_out_of_memory_keeps_the_global_batch_even_if_it_ends_the_nodes(glue, monkeypatch, nodes_survive):
    recipe = {"dropout": 0, "precision": "fp32", "lr": 1e-3, "max_length": 16}
    roomy = glue(**recipe)
    tokens = []

    def small_device(job, listen, *arguments):
        if job.action != "train":
            return run_here(job, listen, *arguments)
        tokens.append(job.hardware.micro_batch_tokens)
        if len(tokens) == 1:
            listen(Fallbacks(layouts=[Layout(strategy="single", precision="fp32", micro_batch_tokens=64)]))
            raise OutOfMemory("The engine ran out of memory.")
        if len(tokens) == 2 and not nodes_survive:
            raise MachineLost("The container was killed.")
        return run_here(job, listen, *arguments)

    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", small_device)
    tight = glue(refresh=True, **recipe)

    assert tokens == ([8192, 64] if nodes_survive else [8192, 64, 64])
    assert tight["metrics"]["validation"] == pytest.approx(roomy["metrics"]["validation"], abs=1e-5)


def test_a_later_attempt_does_not_refresh_what_an_earlier_one_finished(glue, monkeypatch):
    glue()
    jobs = []

    def scoring_fails_once(job, *arguments):
        jobs.append(job.action)
        if jobs == ["train", "evaluate"]:
            raise MachineLost("It was taken away.")
        return run_here(job, *arguments)

    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", scoring_fails_once)
    assert glue(refresh=True)["model"]["cached"] is False
    assert jobs == ["train", "evaluate", "evaluate"]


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
