"""The self-test: it passes on whatever is here, for every model family, and fails when a fault is planted."""

import json
import sys
from dataclasses import replace

import pytest
from accelerate.state import AcceleratorState

from prefect_finetune import selftest as command_line
from prefect_finetune.engine import selftest
from prefect_finetune.engine.fast import attention, trial
from prefect_finetune.engine.selftest.checks import checks_for
from prefect_finetune.engine.selftest.families import FAMILIES
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.state import TrainingState
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import EngineCrash
from prefect_finetune.launch.selftest import SelfTestRunner
from prefect_finetune.spec.jobs import CheckResult, CheckStarted, SelfTestJob
from tests.support.bench import needs_gpus
from tests.support.environment import ROOT
from tests.support.language import FACT_ROWS
from tests.support.processes import command

MEASURED = {"memory": "measured", "speed": "times Trainer's speed"}
"""Their verdicts depend on what else the machine is doing."""


def self_test(*options, **environment):
    done = command(sys.executable, "-m", "prefect_finetune.selftest", "--json", *options, **environment)
    checks = {each["name"]: each for each in json.loads(done.out)["checks"]}
    assert done.status == any(each["status"] == "failed" for each in checks.values())
    return checks


@pytest.fixture(scope="module")
def on_two_processes():
    return self_test("--gpus=0")


@pytest.fixture(scope="module")
def on_the_gpus():
    return self_test()


@pytest.mark.sharded
@pytest.mark.xdist_group("selftest")
@pytest.mark.parametrize("name", checks_for(quick=False))
def test_each_check_and_each_family_on_two_ranks(on_two_processes, name):
    check = on_two_processes[name]
    if name in MEASURED:
        assert MEASURED[name] in check["detail"]
    else:
        assert check["status"] == ("skipped" if name == "fp16" else "passed"), check["detail"]


@pytest.mark.xdist_group("selftest")
@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_gpus(1)) for name in checks_for(quick=False)])
def test_each_check_on_cuda(on_the_gpus, name):
    if (check := on_the_gpus[name])["status"] == "skipped":
        pytest.skip(check["detail"])
    assert check["status"] == "passed", check["detail"]


@pytest.mark.sharded
@pytest.mark.slow
def test_it_needs_no_optional_package(tmp_path):
    absent = ["prefect", "boto3", "botocore", "datasets", "evaluate", "sklearn", "peft", "bitsandbytes", "deepspeed"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n")
    checks = self_test("--gpus=0", "--only=fp32", "--only=job", "--only=lora", "--only=zero2", PYTHONPATH=tmp_path)
    assert [checks[name]["status"] for name in ("fp32", "job")] == ["passed", "passed"]
    assert [checks[name]["detail"] for name in ("lora", "zero2")] == [
        "peft is not installed",
        "deepspeed is not installed",
    ]


def forget_the_window(monkeypatch):
    """The fast path's own trial has rows that are too short to see this."""
    attend = attention.Rule.attend
    monkeypatch.setattr(attention.Rule, "attend", lambda rule, *rest: attend(replace(rule, reach=None), *rest))


def let_rows_see_each_other(monkeypatch):
    monkeypatch.setattr(
        attention.Pack,
        "attend",
        lambda pack, rule, *inputs: attention.row_by_row(rule, attention.Pack([pack.tokens], pack.device), *inputs),
    )


def hide_that_from_the_trial(monkeypatch):
    let_rows_see_each_other(monkeypatch)
    monkeypatch.setattr(trial, "_try_packing", lambda network, *_: attention.use_packed_attention(network))


def scale_the_loss(monkeypatch):
    backward = Strategy.backward
    monkeypatch.setattr(Strategy, "backward", lambda strategy, loss: backward(strategy, loss / 2))


def lose_the_moments(monkeypatch):
    stored_in = TrainingState._stored_in
    monkeypatch.setattr(TrainingState, "_stored_in", lambda *given: (s for s in stored_in(*given) if not s.part))


@pytest.mark.parametrize(
    ("plant", "name", "detail"),
    [
        (forget_the_window, "fp32", "differs from stock transformers by more"),
        (forget_the_window, "bf16", "differs from stock transformers by more"),
        (let_rows_see_each_other, "fp32", "bert was refused the fast path"),
        (hide_that_from_the_trial, "fp32", "differs from stock transformers by more"),
        (hide_that_from_the_trial, "generation", "are not those that the stock model would write"),
        (scale_the_loss, "fp32", "gradients 5e-01"),
        (lose_the_moments, "resume", "differs from an unbroken run by more"),
    ],
)
def test_a_planted_fault_is_found(plant, name, detail, tmp_path, monkeypatch):
    plant(monkeypatch)
    AcceleratorState._reset_state(reset_partial_state=True)
    events = []
    selftest.run(SelfTestJob(store=str(tmp_path / "store"), only=[name]), Session(tmp_path, events.append))
    assert events[-1].name == name
    assert events[-1].status == "failed"
    assert detail in events[-1].detail


def test_a_crash_fails_its_check_and_the_rest_are_still_made(monkeypatch, capsys):
    def engine(job, listen, *_):
        for name in (each for each in ("first", "second", "third") if each not in job.done):
            listen(CheckStarted(name=name, fraction_done=0))
            if name == "second":
                raise EngineCrash("An illegal memory access.")
            listen(CheckResult(name=name, status="passed", detail="fine"))
        return {"jobs": {}}

    monkeypatch.setattr(command_line, "run_engine", engine)
    monkeypatch.setattr(sys, "argv", ["selftest", "--gpus=0"])
    assert command_line.main() == 1
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "passed first fine",
        "failed second An illegal memory access.",
        "passed third fine",
        "2 passed, 1 failed",
    ]


def test_a_whole_job_that_hangs_at_its_end_fails_its_check(bench, tiny_lm, monkeypatch):
    whole = bench.train_job(bench.conversations(FACT_ROWS), tiny_lm).model_dump(mode="json")

    def engine(job, listen, reason_to_stop):
        if job.action == "selftest":
            return {"jobs": {"fsdp-job": whole, "zero3-job": whole}}
        raise reason_to_stop()

    monkeypatch.setattr("prefect_finetune.launch.selftest._SILENT_SECONDS", -1)
    (result,) = SelfTestRunner(print).run(SelfTestJob(store=""), engine)
    assert result.name == "fsdp-job"
    assert result.status == "failed"


def test_a_check_that_hangs_ends_the_test(monkeypatch):
    def engine(job, listen, reason_to_stop):
        listen(CheckStarted(name=f"check {len(job.done)}", fraction_done=0))
        raise reason_to_stop()

    monkeypatch.setattr("prefect_finetune.launch.selftest._SILENT_SECONDS", -1)
    (result,) = SelfTestRunner(print).run(SelfTestJob(store=""), engine)
    assert result.status == "failed"
    assert "the other checks were not made" in result.detail


def test_the_manual_says_which_families_take_the_fast_path():
    rows = (line.split("|") for line in (ROOT / "docs/models.md").read_text().splitlines() if line.startswith("| "))
    listed = {name.strip(" `"): path.strip() == "yes" for _, _, names, path, *_ in rows for name in names.split(",")}
    assert {name: listed.get(name) for name in FAMILIES} == {name: family.fast for name, family in FAMILIES.items()}
