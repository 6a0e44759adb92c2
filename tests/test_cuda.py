"""A build of torch that cannot use a machine's GPUs is found before a job starts."""

import os

import pytest
import torch

from prefect_finetune import __version__
from prefect_finetune.engine.strategy.ranks import claim_machine
from prefect_finetune.errors import InputError
from prefect_finetune.launch import cuda, node
from prefect_finetune.launch.hardware import local_hardware
from prefect_finetune.launch.heartbeat import all_started
from prefect_finetune.launch.node import UNUSABLE_GPUS, probe
from prefect_finetune.planning.offers import offer_notes
from prefect_finetune.spec.compute import Budget, Compute
from prefect_finetune.spec.jobs import Hardware
from prefect_finetune.spec.plans import Quote
from prefect_finetune.targets.cluster.install import Installation
from prefect_finetune.targets.cluster.output import probing


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(name, capability, driver_cuda, torch_cuda):
        (tmp_path / "nvidia-smi").write_text(
            f'#!/bin/sh\ncase "$1" in -L) echo "GPU 0: {name} (UUID: GPU-a)";; '
            f'--query*) echo "{name}, {capability}";;\n'
            f'*) echo "| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: {driver_cuda}  |";; esac\n'
        )
        (tmp_path / "nvidia-smi").chmod(0o755)
        (tmp_path / "version.py").write_text(f"__all__ = ['cuda']\ncuda: Optional[str] = {torch_cuda!r}\n")
        monkeypatch.setattr(cuda, "find_spec", lambda _: type("Spec", (), {"origin": str(tmp_path / "__init__.py")}))
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return machine


@pytest.mark.parametrize(
    ("found", "problem"),
    [
        (
            ("NVIDIA A100", "8.0", "12.4", "13.0"),
            "needs driver 580 or later, and this machine's driver goes up to CUDA 12.4",
        ),
        (("Tesla V100-SXM2", "7.0", "13.0", "13.0"), "does not support the Tesla V100-SXM2"),
    ],
)
def test_a_run_and_a_targets_check_refuse(machine, bench, found, problem):
    machine(*found)
    with pytest.raises(InputError, match=f"{problem}.*CUDA 12.6"):
        local_hardware(Compute(gpus=1), emulated=False)
    with probing(bench.store) as token:
        assert problem in probe(bench.store, token, __version__).problem
    assert local_hardware(Compute(gpus=0), emulated=False).device == "cpu"


@pytest.mark.parametrize("found", [("Tesla V100-SXM2", "7.0", "12.2", "12.6"), ("Tesla T4", "7.5", "13.1", "13.0")])
def test_a_build_that_suits_is_let_through(machine, found):
    machine(*found)
    assert local_hardware(Compute(gpus=1), emulated=False).device == "cuda"


def test_a_rented_machine_with_an_old_driver_leaves_before_it_joins_the_job(machine, bench, monkeypatch):
    machine("NVIDIA A100", "8.0", "12.4", "13.0")
    with probing(bench.store) as token:
        monkeypatch.setattr("sys.argv", ["node", f"--store={bench.store.uri}", f"--token={token}", "--rented-gpus=1"])
        with pytest.raises(SystemExit, match=f"^{UNUSABLE_GPUS} torch is built for CUDA 13, which needs driver 580"):
            node.main()
        assert not all_started(bench.store, token, 1)


def test_the_engine_asks_torch_itself(monkeypatch):
    answers = {"device_count": 1, "set_device": None, "get_arch_list": ["sm_75", "sm_90a", "compute_120"]}
    for name, answer in (answers | {"get_device_capability": (7, 0), "get_device_name": "V100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(InputError, match="this build of torch has no code for the V100"):
        claim_machine(Hardware(device="cuda"))


def test_a_plan_says_so_of_an_old_gpu():
    notes = [
        offer_notes(Quote(instance="x", gpu=gpu, gpu_memory_mib=1), Compute(gpus=1), Budget(), None)
        for gpu in ("V100", "T4")
    ]
    assert ["does not support this GPU" in "".join(each) for each in notes] == [True, False]


def test_an_ssh_host_takes_torch_from_the_index_that_is_named():
    usual, other = Installation("home"), Installation("home", "https://index.example/cu126?a=$b")
    first, second = (line for line in other.script.splitlines() if "pip install" in line)
    assert first.endswith(
        f"'--index-url=https://index.example/cu126?a=$b' torch=={torch.__version__.partition('+')[0]}"
    )
    assert "--index-url" not in second + usual.script
    assert usual.python != other.python
