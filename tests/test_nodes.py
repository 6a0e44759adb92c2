"""The decisions behind jobs on several machines, without any cluster."""

import json
import math
import os
import socket
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from prefect_finetune import __version__
from prefect_finetune.blocks import DockerTarget, LocalTarget, SlurmTarget, SshTarget
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import InputError, NoCapacity, StoreError, TargetError
from prefect_finetune.launch import hardware, node, rendezvous
from prefect_finetune.launch.hardware import share_cores
from prefect_finetune.launch.heartbeat import Heartbeat, Orders, Report, orders_path, read_beat, report_path
from prefect_finetune.nodes import remote
from prefect_finetune.nodes.local import Terms
from prefect_finetune.nodes.retries import RetryPolicy
from prefect_finetune.planning.offers import rejection_reason
from prefect_finetune.spec.compute import Budget, Compute
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.plans import Attempt, is_gpu
from prefect_finetune.store import open_store
from prefect_finetune.targets.allocation import Request, Status
from prefect_finetune.targets.cluster.shell import Shell, exports, path_word
from prefect_finetune.targets.ecs import job_template
from prefect_finetune.targets.slurm.allocation import why_ended
from prefect_finetune.targets.slurm.resources import Node, parse_gpus, resource_flags, usable_cpus
from prefect_finetune.targets.ssh.allocation import Hosts
from tests.support.offers import ON_DEMAND

ORDERS = Orders(target="lab", key="k", nodes=1, silence_seconds=10)
# Two sockets of four cores with two threads each, numbered as Linux does.
SERVER = {cpu: (cpu % 8 // 4, cpu % 4) for cpu in range(16)}


@pytest.mark.parametrize(
    ("places", "ranks", "expected"),
    [
        (SERVER, 2, ([[0, 8, 1, 9, 2, 10, 3, 11], [4, 12, 5, 13, 6, 14, 7, 15]], 4)),
        (SERVER, 4, ([[0, 8, 1, 9], [2, 10, 3, 11], [4, 12, 5, 13], [6, 14, 7, 15]], 2)),
        (SERVER, 6, ([[0, 8], [1, 9], [2, 10], [4, 12], [5, 13], [6, 14]], 1)),
        ({0: (0, 0), 1: (0, 0)}, 2, ([[0], [1]], 1)),
        ({0: (0, 0), 1: (0, 0)}, 1, ([[0, 1]], 2)),
        ({0: (0, 0), 1: (0, 1)}, 3, ([], 1)),
    ],
)
def test_ranks_get_their_own_cores(places, ranks, expected):
    assert share_cores(places, ranks) == expected


PARTITION = [
    Node(name, "idle", cpus, parse_gpus(resources))
    for name, cpus, resources in [
        ("mig", 64, "gpu:a100_1g.10gb:28(S:0-1)"),
        ("big", 64, "gpu:a100_80gb:4(S:0-1),shard:a100_80gb:16"),
        ("large", 96, "gpu:a100l:8"),
        ("small", 8, "gpu:rtx3090:4"),
        ("plain", 128, "(null)"),
    ]
]


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        ({"gpus": 4, "gpu_type": "A100"}, ["--gres=gpu:a100_80gb:4", "--cpus-per-task=64"]),
        ({"gpus": 2, "gpu_type": "A100L"}, ["--gres=gpu:a100l:2", "--cpus-per-task=24"]),
        ({"gpus": 1, "gpu_type": "NVIDIA RTX 3090"}, ["--gres=gpu:rtx3090:1", "--cpus-per-task=2"]),
        ({"gpus": 1, "gpu_type": "a100_1g.10gb"}, ["--gres=gpu:a100_1g.10gb:1", "--cpus-per-task=2"]),
        ({"gpus": 4}, ["--gres=gpu:4", "--cpus-per-task=48"]),
        ({"gpus": 4, "nodes": 4}, ["--gres=gpu:4", "--cpus-per-task=8"]),
        ({"gpus": 0, "processes": 2}, ["--cpus-per-task=64"]),
    ],
)
def test_what_slurm_is_asked_for(compute, expected):
    assert resource_flags(Compute(**compute), PARTITION)[2:] == expected


def test_a_gpu_type_that_the_partition_lacks_is_refused_with_the_sites_names():
    with pytest.raises(TargetError, match=r'no "H100". Slurm calls its GPUs: a100_1g.10gb, a100_80gb, a100l, rtx3090'):
        resource_flags(Compute(gpus=1, gpu_type="H100"), PARTITION)
    (offer,) = SlurmTarget(gpu="A100").offers(Compute(), None)
    assert rejection_reason(offer, Compute(gpus=1, gpu_type="a100l"), Budget()) is None
    assert is_gpu("rtx3090", "NVIDIA GeForce RTX 3090")


@pytest.mark.parametrize(
    ("node", "most", "cpus"),
    [
        ("CPUAlloc=0 CPUEfctv=60 CPUTot=64 CoreSpecCount=2 ThreadsPerCore=2", "UNLIMITED", 60),
        ("CPUAlloc=0 CPUTot=64 CoreSpecCount=2 ThreadsPerCore=2", "UNLIMITED", 60),
        ("CPUTot=64 ThreadsPerCore=2", "48", 48),
    ],
)
def test_the_cpus_that_a_job_may_have(node, most, cpus):
    assert usable_cpus(node, most) == cpus


def test_the_ram_is_the_jobs_own(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    assert hardware.ram_mib() == 300

    limits = {"slurm/job_7/memory.max": 5, "slurm/job_7/step_0/memory.max": "max", "slurm/job_8/memory.max": 1}
    for name, limit in (limits | {"memory/old/memory.limit_in_bytes": 9}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    (tmp_path / "own").write_text("0::/slurm/job_7/step_0\n4:memory:/old/task\n3:cpu:/slurm/job_8\n")
    assert hardware._cgroup_limits(tmp_path / "own", tmp_path) == [5, 9]


def test_a_coordinator_inside_a_slurm_job_keeps_that_jobs_variables_to_itself(monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "CUDA_VISIBLE_DEVICES", "SLURM_CONF"):
        monkeypatch.setenv(name, "1")
    assert Shell().run("env | grep -E '^(SLURM|CUDA_VIS)'").out == "SLURM_CONF=1\n"


def test_setup_runs_in_a_login_shell_and_a_failure_is_its_cause_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".bash_profile").write_text(f'module() {{ {sys.executable} -Ic "import $2"; }}')
    hosts = Hosts([], "folder", "python", ["module load no_cuda"])
    done = hosts.run_node(Shell(), Request("token", "store"), "")
    assert done.error_text == "ModuleNotFoundError: No module named 'no_cuda'"


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        ({"JobState": "NODE_FAIL"}, "MachineLost"),
        ({"JobState": "TIMEOUT"}, "MachineLost"),
        ({"JobState": "OUT_OF_MEMORY"}, "OutOfMemory"),
        ({"JobState": "COMPLETED", "TimeLimit": "1-00:00:00", "RunTime": "23:57:00"}, "MachineLost"),
        ({"JobState": "COMPLETED", "TimeLimit": "1-00:00:00", "RunTime": "20:00:00"}, None),
        ({"JobState": "COMPLETED", "TimeLimit": "UNLIMITED", "RunTime": "20:00:00"}, None),
    ],
)
def test_why_a_slurm_job_ended(job, kind):
    assert getattr(why_ended({"JobId": "1"} | job, 180, ""), "name", None) == kind


@pytest.mark.parametrize("text", ["a b", "it's", '"', "$(echo no)", "`echo no`", "a\nb", "}", "\\", "~", "-n", "猫"])
def test_any_text_reaches_a_script_as_it_is(text, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a b")
    script = f'{exports({"TEXT": text})}printf "%s|" "$TEXT" {path_word(text)} {path_word(f"~/{text}")}'
    assert Shell().run(script).out == f"{text}|{text}|/home/a b/{text}|"


def test_a_node_passes_over_an_address_where_something_else_answers():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        port = server.getsockname()[1]
        with socket.create_server(("127.0.0.2", port)) as stranger:
            pool.submit(lambda: stranger.accept()[0].close())
            first = pool.submit(rendezvous.accept, server, "token", 1, lambda: True)
            assert rendezvous.connect(1, ["127.0.0.2", "127.0.0.1"], port, "token").address == "127.0.0.1"
        assert first.result().interface == "lo"
        with pytest.raises(TargetError, match="cannot be used"):
            rendezvous.listen(port)


@pytest.mark.parametrize("target", [LocalTarget(), DockerTarget(image="i")])
def test_one_machine_refuses_nodes(target):
    with pytest.raises(InputError, match=r"^nodes: the target .* is one machine"):
        target.require_fit(Execution(compute=Compute(nodes=2)))


def test_limits_and_costs_count_every_node():
    compute = Compute(gpus=2, nodes=3)
    offer = ON_DEMAND.model_copy(update={"nodes": 3, "idle_seconds": 0, "most_nodes": 2})
    policy = RetryPolicy(compute, Budget(max_cost=27), [offer])
    policy.attempts.append(Attempt(offer=offer, micro_batch_tokens=1, seconds=3600))
    assert policy.spend.estimated_dollars == 18
    assert policy.spend.gpu_seconds == 21600
    assert policy.seconds_allowed(offer) == 1800
    assert rejection_reason(offer, compute, Budget()) == "the target has 2 of the 3 nodes asked for"
    with pytest.raises(InputError, match="allows 4 and the run asks for 6"):
        SshTarget(hosts="a", max_gpus=4).require_fit(Execution(compute=compute))


def test_an_earlier_versions_ecs_pool_gains_the_network_mode_and_time_to_stop():
    earlier = job_template.new()
    del (
        earlier["variables"]["properties"]["network_mode"],
        earlier["job_configuration"]["task_definition"]["networkMode"],
    )
    earlier["job_configuration"]["task_definition"]["containerDefinitions"][0]["stopTimeout"] = 120
    assert job_template.updated(earlier) == job_template.new()
    assert job_template.updated({"variables": {"properties": {}}}) is None


@pytest.mark.parametrize(
    ("version", "store_is_away", "reason"),
    [
        (__version__, False, "The coordinator gave no sign of life."),
        (
            "0.0.1",
            False,
            f"has prefect-finetune {__version__}, not 0.0.1. Install that there, or build its image again.",
        ),
        (__version__, True, "could not reach the store."),
    ],
)
def test_a_node_leaves_by_itself(tmp_path, monkeypatch, version, store_is_away, reason):
    store = open_store(str(tmp_path))
    store.write_record(orders_path("t"), ORDERS.model_dump())
    if store_is_away:
        monkeypatch.setattr(node, "_STORE_SECONDS", 0.5)
        monkeypatch.setattr(store, "read_record", Mock(side_effect=StoreError("away")))

    node.Node(store, Namespace(token="t", silence=0.2, node=0, version=version)).run()

    assert json.loads((tmp_path / "jobs/t/node-0.json").read_text())["left"]["message"].endswith(reason)


def test_a_node_that_gets_no_work_leaves(tmp_path, monkeypatch):
    store = open_store(str(tmp_path))
    monkeypatch.setattr(node, "_IDLE_SECONDS", 0.3)
    with Heartbeat(store, orders_path("t"), ORDERS, [], 10):
        node.Node(store, Namespace(token="t", silence=10, node=0, version=__version__)).run()
    assert read_beat(store, report_path("t", 0), Report).left.message.endswith("was given no work.")


def test_two_docker_jobs_never_share_a_gpu(tmp_path):
    store = FinetuneStore(folder=str(tmp_path))
    target = DockerTarget(image="i", gpus=3, work_pool="box")

    def devices(token, gpus):
        store.opened.write_record(orders_path(token), {})
        reserved = target.reserve(target.request(token, store, compute=Compute(gpus=gpus)), store)
        variables = reserved and target.job_variables(reserved, 0, store)
        return reserved and variables["container_create_kwargs"]["device_requests"][0]["DeviceIDs"]

    assert [devices("a", 2), devices("b", 2), devices("c", 1)] == [["0", "1"], None, ["2"]]
    (tmp_path / "jobs/a/node-0.json").touch()
    os.utime(tmp_path / "jobs/a/coordinator.json", (0, 0))
    assert devices("b", 2) is None, "a node that has outlived its coordinator keeps them"
    os.utime(tmp_path / "jobs/a/node-0.json", (0, 0))
    assert devices("b", 2) == ["0", "1"]


class Rental:
    """Remote nodes whose allocation says what a test wants, on a clock that the test moves."""

    def __init__(self, folder, monkeypatch, patience=math.inf):
        self.now = 0
        clock = Mock(monotonic=lambda: self.now, time=lambda: 1 + self.now)
        monkeypatch.setattr(remote, "time", clock)
        monkeypatch.setattr(remote, "log", Mock())
        store = FinetuneStore(folder=str(folder))
        target = DockerTarget(image="i")
        self.nodes = remote.RemoteNodes(store, Terms(patience=patience), target, target.request("t", store), "key")
        self.nodes._allocation = Mock(longest_poll_seconds=2, **{"new_output.return_value": ""})
        self.nodes._group = self.group = Mock(started=0, active_at=0)

    def problem_at(self, seconds, status):
        self.now = seconds
        self.nodes._allocation.status.return_value = status
        self.nodes._have_stopped()
        return self.nodes._problem()


def test_the_wait_for_capacity_starts_again_while_a_machine_boots(tmp_path, monkeypatch):
    rental = Rental(tmp_path, monkeypatch)
    assert rental.problem_at(9000, Status("queued")) is None, "a queue is worth waiting in"
    assert rental.problem_at(9010, Status("waiting")) is None
    assert rental.problem_at(9900, Status("waiting", machine_is_coming=True)) is None
    assert rental.problem_at(10_400, Status("waiting")) is None
    assert str(rental.problem_at(10_600, Status("waiting", detail="None"))) == "No machine came within 0:10:00. None."


def test_a_queue_is_left_if_another_target_is_still_to_be_tried(tmp_path, monkeypatch):
    rental = Rental(tmp_path, monkeypatch, patience=1800)
    assert rental.problem_at(1700, Status("queued")) is None
    assert isinstance(rental.problem_at(1900, Status("queued")), NoCapacity)


def test_a_machine_whose_node_never_starts_is_given_up(tmp_path, monkeypatch):
    rental = Rental(tmp_path, monkeypatch)
    assert rental.problem_at(10, Status("placed")) is None
    assert "had a machine for 0:30:00 and did not start" in str(rental.problem_at(1900, Status("placed")))


def test_a_job_that_is_alive_and_makes_no_progress_is_stopped(tmp_path, monkeypatch):
    rental = Rental(tmp_path, monkeypatch)
    rental.group.started = 1
    assert rental.problem_at(7100, Status("placed")) is None
    rental.group.active_at = 7100
    assert rental.problem_at(14_000, Status("placed")) is None
    assert "made no progress for 2:00:00" in str(rental.problem_at(14_400, Status("placed")))
