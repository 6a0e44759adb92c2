"""Which machines fit, in what order, and how long they are thought to take."""

import os

import pytest

from prefect_finetune.errors import InputError
from prefect_finetune.launch.hardware import local_gpus, local_hardware
from prefect_finetune.planning.estimates import estimate, read_timings, record_timing
from prefect_finetune.planning.offers import cheapest_first, offer_notes, rejection_reason
from prefect_finetune.spec.compute import Budget, Compute
from prefect_finetune.spec.plans import Quote
from prefect_finetune.spec.references import ModelRef, Training
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import open_store
from tests.support.offers import ON_DEMAND, SPOT, make_run

UNPRICED = ON_DEMAND.model_copy(update={"price": None, "unpriced_because": "AWS lists none"})
BERT = Workload(parameters=110_000_000, active_parameters=85_000_000, tokens_per_row=50, max_length=128, cut={})


@pytest.mark.parametrize(
    ("offer", "compute", "budget", "reason"),
    [
        (SPOT, {"gpus": 4, "gpu_type": "a10g"}, {"spot": "only", "max_price": 2, "max_cost": 1.1}, None),
        (UNPRICED, {"gpus": 1}, {"max_duration": "1h"}, None),
        (SPOT, {"gpus": 0}, {}, None),
        (SPOT, {"gpus": 8}, {}, "it has 4 of the 8 GPUs asked for"),
        (SPOT, {"gpus": 1, "gpu_type": "A10"}, {}, "its GPU is A10G and gpu_type is A10"),
        (SPOT, {"gpus": 1}, {"spot": "never"}, "it is spot and spot is never"),
        (ON_DEMAND, {"gpus": 1}, {"spot": "only"}, "it is not spot and spot is only"),
        (ON_DEMAND, {"gpus": 1}, {"max_price": 5.5}, "it costs $6.00 an hour and max_price is 5.5"),
        (ON_DEMAND, {"gpus": 1}, {"max_cost": 3}, "its idle time alone costs $3.00 and max_cost is 3"),
        (UNPRICED, {}, {"max_price": 9}, "max_price cannot be checked, as its price is unknown: AWS lists none"),
        (UNPRICED, {}, {"max_cost": 9}, "max_cost cannot be checked, as its price is unknown: AWS lists none"),
    ],
)
def test_why_an_offer_is_rejected(offer, compute, budget, reason):
    assert rejection_reason(offer, Compute(**compute), Budget(**budget)) == reason


def test_an_unknown_price_is_not_a_low_one():
    quotes = [Quote(**dict(offer)) for offer in (UNPRICED, ON_DEMAND, SPOT)]
    assert [quote.price for quote in cheapest_first(quotes)] == [2, 6, None]


def test_offer_notes():
    quote = Quote(**dict(SPOT), estimated_seconds=7200, estimated_dollars=5)
    assert len(offer_notes(quote, Compute(gpus=4), Budget(), None)) == 1
    unused, _, cap = offer_notes(quote, Compute(gpus=2), Budget(max_cost=4), None)
    assert unused == "gpus=2 rents g5.12xlarge, a 4-GPU machine: all of it is paid for."
    assert cap.startswith("The estimate is over max_cost")


def trained(seconds, **changes):
    facts = {"steps": 300, "world_size": 2, "device": "cuda", "device_name": "NVIDIA A10G", "emulated": False}
    rest = {"strategy": "ddp", "precision": "bf16", "resumed_from_step": None, "max_length": 128}
    return ModelRef(id="m", uri="", training=Training(seconds=seconds, **facts | rest | changes))


def test_estimates_learn_from_earlier_runs(tmp_path):
    store, run = open_store(str(tmp_path)), make_run()

    def seconds(run, steps=3000, offer=SPOT):
        return estimate(run, BERT, steps, "aws", offer, read_timings(store))

    assert seconds(run)[1] == "rule of thumb"
    assert seconds(run, offer=SPOT.model_copy(update={"gpu": "Z9"})) == (None, "no earlier run")
    record_timing(store, run.job, "aws", SPOT, trained(1, emulated=True), BERT)
    assert read_timings(store) == []

    for measured in (59, 60, 900):
        record_timing(store, run.job, "elsewhere", SPOT, trained(measured), BERT)
    # Ten times the steps; 31 passes over 100 rows at a third of a training row's cost; two loads of 20 s.
    expected = 600 + 60 * (3100 / 3) / (300 * 16) + 40
    assert seconds(run) == (pytest.approx(expected), "3 like runs")
    assert seconds(make_run(gpus=1)) == (pytest.approx(2 * (expected - 40) + 40), "3 other runs")
    assert seconds(run, offer=SPOT.model_copy(update={"gpu": "L4"}))[1] == "rule of thumb"


@pytest.mark.parametrize(("times", "basis"), [(0.005, "rule of thumb"), (0.25, "1 other run"), (80, "rule of thumb")])
def test_only_a_model_of_like_size_tells_another_ones_speed(tmp_path, times, basis):
    store, run = open_store(str(tmp_path)), make_run()
    other = make_run(version="other").job
    size = BERT.model_copy(update={"active_parameters": round(times * BERT.active_parameters)})
    record_timing(store, other, "aws", SPOT, trained(3), size)
    assert estimate(run, BERT, 3000, "aws", SPOT, read_timings(store))[1] == basis


@pytest.fixture
def three_gpus(tmp_path, monkeypatch):
    listing = (
        "GPU 0: NVIDIA L40S (UUID: GPU-aaa)\nGPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bbb)\n"
        "  MIG 1g.5gb Device 0: (UUID: MIG-ccc)\nGPU 2: Tesla T4 (UUID: GPU-ddd)"
    )
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_this_machines_gpus(three_gpus, monkeypatch):
    assert local_hardware(Compute(gpus=3), emulated=False).device == "cuda"
    with pytest.raises(InputError, match="asks for L4 and this machine has NVIDIA L40S"):
        local_hardware(Compute(gpus=1, gpu_type="L4"), emulated=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,MIG-ccc,7,0")
    assert local_gpus() == ["Tesla T4", "NVIDIA A100-SXM4-40GB"]
    with pytest.raises(InputError, match="asks for 3 and this machine has 2"):
        local_hardware(Compute(gpus=3), emulated=False)
