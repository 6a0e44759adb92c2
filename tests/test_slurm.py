"""Runs on a real Slurm cluster of two nodes, through the real server and worker."""

import json
import sys

import pytest
from prefect.states import Cancelling

from tests.support.clusters import Slurm, Sshd, nodes_of, private_network, program, ranks_of
from tests.support.contract import TargetContract, flashcards, log_of_attempt, own_work, wait_for_steps
from tests.support.drills import attempts_of
from tests.support.environment import EMULATE_GPUS, STORE
from tests.support.processes import params, wait_for
from tests.support.site import Site

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm")]
AWKWARD = 'it\'s a "$(touch pwned)" 100%j\nfolder'


@pytest.fixture(scope="module")
def _slurm(tmp_path_factory):
    with private_network(), Slurm(tmp_path_factory.mktemp("slurm")).up() as slurm:
        yield slurm


@pytest.fixture
def slurm(_slurm):
    yield _slurm
    _slurm.clear()


@pytest.fixture(scope="module")
def site(tmp_path_factory, _slurm):
    folder = tmp_path_factory.mktemp("site")
    site = Site(folder, **{STORE: folder / AWKWARD / "store", EMULATE_GPUS: "true"}, **_slurm.settings)
    with site.up():
        site.add_target("slurm", "hpc", log_folder=str(folder / AWKWARD / "logs"), silence_seconds=40)
        yield site


@pytest.fixture
def assert_idle(site, slurm):
    def check():
        assert slurm.jobs == []
        assert nodes_of(site.store.uri) == []
        assert not list(site.folder.rglob("pwned"))

    return check


@pytest.fixture
def work(tmp_path, tiny_lm):
    return own_work(flashcards(tmp_path), tiny_lm, target="hpc", gpus=0)


def sibling(site, name, **fields):
    site.add_target("slurm", name, **{"log_folder": str(site.folder / "logs")} | fields)
    return name


class TestSlurm(TargetContract):
    backends = ("slurm",)

    @pytest.fixture
    def target(self):
        return {"target": "hpc", "nodes": 2, "gpus": 0}


@pytest.mark.slow
def test_a_job_waits_with_its_reason_then_gets_two_gpus(site, slurm, assert_idle, data, tiny_model):
    blocker = slurm.run("sbatch", "--parsable", "--nodes=2", "--ntasks=8", "--output=/dev/null", "--wrap=sleep 600")
    values = {"data": data, "model": tiny_model, "gpus": 2, "gpu_type": "A100L", "target": "hpc", "max_steps": 3}

    def queued():
        run_id = site.start("finetune/glue", **values)
        wait_for(lambda: "is PENDING (Resources)" in site.logs(run_id), "the queue's reason")
        return run_id

    site.api.set_flow_run_state(cancelled := queued(), Cancelling())
    assert site.finished(cancelled).state.is_cancelled()
    assert slurm.jobs == [blocker]

    run_id = queued()
    (job,) = set(slurm.jobs) - {blocker}
    asked = slurm.run("scontrol", "show", "job", job).replace("gres/", "gres:").split()
    assert {"TresPerNode=gres:gpu:a100l:2", "CPUs/Task=4"} <= set(asked)
    slurm.run("scancel", blocker)

    result = site.result(run_id)
    assert result["training"]["world_size"] == 2
    assert "Training for 3 steps on 2 x emulated GPU" in site.logs(run_id)
    assert_idle()


@pytest.mark.slow
def test_each_kind_of_loss_resumes_and_an_outside_scancel_ends_the_run(site, slurm, assert_idle, work):
    def preempt():
        slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    faults = {
        "was requeued": lambda: slurm.run("scontrol", "requeue", *slurm.jobs),
        "killed (SIGKILL)": lambda: ranks_of(site.store.uri)[-1].kill(),
        "ended as PREEMPTED": preempt,
        "reached its time limit": lambda: slurm.run("scontrol", "update", f"JobId={slurm.jobs[0]}", "TimeLimit=3"),
        "Someone cancelled Slurm job": lambda: slurm.run("scancel", *slurm.jobs),
    }
    run_id = site.start("finetune/instruct", **work | {"nodes": 2, "max_steps": 10**6, "checkpoint_seconds": 0.5})
    for attempt, fault in enumerate(faults.values()):
        wait_for_steps(site, run_id, attempt, "Saved a checkpoint")
        fault()

    assert site.finished(run_id).state.is_cancelled()
    reasons = [row["reason"] for row in attempts_of(site, run_id)]
    assert [expected for expected, reason in zip(faults, reasons, strict=True) if expected not in reason] == [], reasons
    assert all("Resuming from the checkpoint" in log_of_attempt(site, run_id, attempt) for attempt in range(1, 5))
    assert_idle()


@pytest.mark.slow
def test_two_processes_on_each_of_two_nodes_through_ssh_and_mpirun(site, slurm, assert_idle, work, tmp_path):
    program("mpirun")
    (tmp_path / "sshd").mkdir()
    sshd = Sshd(tmp_path / "sshd")
    sshd.start({"SLURM_CONF": slurm.settings["SLURM_CONF"]})
    arguments = "--allow-run-as-root --mca oob_tcp_if_include lo -x FROM_MPIRUN=yes"
    fields = {"launcher": "mpirun", "mpirun_arguments": arguments, "port": 29876}
    fields |= {"login_host": sshd.hosts[0], "python": sys.executable, "setup": "export FROM_SETUP='a b'", **sshd.login}
    try:
        target = sibling(site, "far", **fields)
        run_id = site.start("finetune/instruct", **work | {"target": target, "nodes": 2, "processes": 2})
        ranks = wait_for(lambda: len(found := ranks_of(site.store.uri)) == 4 and found, "four ranks")
        seen = [[rank.environ()[name] for name in ("FROM_MPIRUN", "FROM_SETUP", "MASTER_PORT")] for rank in ranks]
        result = site.result(run_id)
    finally:
        sshd.stop()

    assert seen == [["yes", "a b", "29876"]] * 4
    assert result["training"]["world_size"] == 4
    assert result["training"]["nodes"] == 2
    assert_idle()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"partition": "nowhere"}, "Slurm refused the job: sbatch: error: invalid partition"),
        ({"setup": "module load nothing"}, "module: command not found"),
    ],
)
@pytest.mark.slow
def test_a_job_that_cannot_start_ends_with_the_reason(site, assert_idle, work, fields, reason):
    of_other_tests = site.log.read_text()
    done = site.cli("run", "instruct", *params(work | {"target": sibling(site, f"bad-{next(iter(fields))}", **fields)}))
    assert done.status == 1
    assert reason in done.err.splitlines()[-1]
    assert "Traceback" not in done.err + site.log.read_text().removeprefix(of_other_tests)
    assert_idle()


def test_target_check(site, slurm):
    def findings(target):
        return {
            f["check"]: (f["status"], f["message"])
            for f in json.loads(site.cli("target", "check", target, "--json").out)["findings"]
        }

    ready = findings("hpc")
    assert "TresPerNode=gres:gpu:1" in slurm.run("scontrol", "show", "jobs").replace("gres/", "gres:")
    assert {status for status, _ in ready.values()} == {"ok"}
    assert ready["nodes"][1] == "this version and the store on n1, n2 (2 of 2)"
    assert findings(sibling(site, "lost", partition="gpu"))["partition"] == (
        "failed",
        'Slurm has no partition "gpu". Set partition to one of: test, urgent.',
    )
    unwritable = findings(sibling(site, "shut", log_folder="/proc/logs"))
    assert unwritable["log folder"][0] == "failed"
    assert unwritable["nodes"][0] == "failed"
