"""Liger's kernels beside the stock models. Triton's interpreter gives their values on a CPU, and has no bf16."""

import json
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from prefect_finetune.engine.fast import kernels
from tests.support import missing
from tests.support.environment import ROOT
from tests.support.installs import must

pytestmark = [pytest.mark.liger, pytest.mark.xdist_group("liger")]
NORM, ROPE, GATE = (f"Liger{name}FunctionBackward" for name in ("RMSNorm", "StridedRope", "SiLUMul"))
DIFFERS = "it gave other values in a trial"


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    libraries = ROOT / ".venv/liger"
    if not libraries.exists():
        missing("Liger and Triton are not installed; run `make .venv/liger`")
    folder = tmp_path_factory.mktemp("fused")
    settings = {"PYTHONPATH": f"{ROOT / 'src'}:{libraries}", "TRITON_INTERPRET": 1}
    must(sys.executable, "-m", "tests.support.fused", folder, cwd=ROOT, **settings)
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize(
    ("case", "operations", "obstacles"),
    [
        ("llama", {NORM, ROPE, GATE}, {}),
        ("llama in fp16", {NORM, ROPE, GATE}, {}),
        ("qwen3", {NORM, ROPE, GATE}, {}),
        ("gemma3", {NORM, ROPE}, {}),
        ("a part of each head rotates", {NORM}, {}),
        ("neighbours rotate together", {NORM, GATE}, {"RoPE": DIFFERS}),
        ("a gate is scaled", {NORM, ROPE}, {"SwiGLU": DIFFERS}),
        ("no compiler", {NORM, GATE}, {"RoPE": "it failed in a trial (RuntimeError: Failed to find C compiler.)"}),
    ],
)
def test_a_model_gets_the_kernels_that_give_its_own_outputs_and_gradients(found, case, operations, obstacles):
    assert {name: why for name, why in found[case]["obstacles"].items() if why} == obstacles
    assert set(found[case]["operations"]) == operations
    assert found[case]["stock_operations"] == []
    assert found[case]["error"] < (0.01 if "fp16" in case else 1e-5)


def test_a_job_trains_alike_with_them_and_says_which_it_has(found):
    assert "RMSNorm is fused.\nRoPE is fused.\nSwiGLU is fused." in found["fused job"]["notes"]
    assert "fused" not in found["plain job"]["notes"]
    assert found["fused job"]["figures"] == pytest.approx(found["plain job"]["figures"], rel=1e-4)


def test_without_the_extra_a_model_stays_as_it_is(tiny_lm, monkeypatch):
    monkeypatch.setattr(kernels, "find_spec", lambda _: None)
    network = AutoModelForCausalLM.from_pretrained(tiny_lm)
    obstacles = kernels.use_fused_kernels(network, torch.device("cpu"), torch.float32)
    assert obstacles == dict.fromkeys(["RMSNorm", "RoPE", "SwiGLU"], "the liger extra is not installed")
    assert not any("forward" in vars(module) for module in network.modules())
