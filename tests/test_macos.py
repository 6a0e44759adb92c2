"""What a Mac lacks, by simulation on Linux. None of this has run on a Mac."""

import sys

import pytest
import torch

from prefect_finetune.engine.strategy.ranks import has_bf16
from prefect_finetune.launch.engine import environment
from tests.support.environment import ROOT
from tests.support.processes import cli, params


@pytest.mark.skipif(sys.platform != "linux", reason="there is nothing to take away")
def test_a_run_needs_neither_linuxs_files_nor_its_affinity_calls(api, store, data, tiny_model, tmp_path):
    values = {"data": data, "model": tiny_model, "max_steps": 2, "processes": 2}
    simulation = {"PYTHONPATH": ROOT / "tests/support/without_linux", "HIDDEN_FILES": tmp_path / "hidden"}

    done = cli("run", "glue", *params(values), "--json", **simulation)

    assert done.json["training"]["world_size"] == 2
    assert "1 on any; 1 on any" in done.err
    assert {"/proc/cpuinfo", "/proc/self/cgroup"} <= set((tmp_path / "hidden").read_text().split())


def test_a_mac_trains_in_fp32_and_its_ranks_meet_on_its_own_loopback(bench, data, tiny_model, monkeypatch):
    job = bench.train_job(bench.dataset(data), tiny_model, ranks=2)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": True})
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    for system, expected in {"linux": (True, "lo"), "darwin": (False, "lo0")}.items():
        with monkeypatch.context() as changes:
            changes.setattr(sys, "platform", system)
            assert (has_bf16("cpu"), environment(job, {})["GLOO_SOCKET_IFNAME"]) == expected
