"""What only a GPU run does, as far as a CPU can show it: 16 bits, moves between devices, and DDP's memory."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from bitsandbytes.nn import Linear4bit
from torch.utils._python_dispatch import TorchDispatchMode

from prefect_finetune.engine import rounding, train
from prefect_finetune.engine.fast import attention
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy, ranks, strategy_for
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.planning.memory import LOGITS_AT_ONCE
from prefect_finetune.spec.jobs import Hardware
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.plans import Layout
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import look_up
from tests.support.bench import history
from tests.support.kinds import SAMPLES
from tests.support.language import FACT_ROWS


@pytest.fixture
def overflow(monkeypatch):
    """Trains in fp16 with torch's own scaler. Call it with the power of two from which the loss scale starts."""
    join, powers = ranks.join, []

    def with_a_scaler(hardware, precision):
        accelerator = join(hardware)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** powers[-1])
        accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
        return accelerator

    monkeypatch.setattr(ranks, "join", with_a_scaler)
    for module in ("engine.train", "planning.layout"):
        monkeypatch.setattr(f"prefect_finetune.{module}.choose_precision", lambda *_: "fp16")
    return powers.append


def test_a_few_overflows_are_skipped_and_counted(bench, tiny_lm, overflow):
    overflow(22)
    model = bench.train(bench.conversations(FACT_ROWS), tiny_lm, precision="fp16", max_steps=20)

    skipped = sum(step["grad_norm"] is None for step in history(model)["steps"])
    assert 0 < skipped == model.details["training"]["skipped_steps"]
    assert f"not finite: {skipped} steps." in bench.notes


@pytest.mark.parametrize(("steps", "problem"), [(1000, "15 steps in a row, up to step 15,"), (5, "5 of 5 steps")])
def test_a_model_that_fp16_could_not_train_is_not_stored(bench, tiny_lm, overflow, steps, problem):
    overflow(60)
    with pytest.raises(NonFiniteLoss, match=f"^In fp16, {problem} overflowed .* Set precision=fp32"):
        bench.train(bench.conversations(FACT_ROWS), tiny_lm, precision="fp16", max_steps=steps)
    assert not bench.store.backend.sizes("models")


@pytest.mark.parametrize(("skipped", "is_hit"), [(2, True), (3, False)])
def test_a_stored_model_that_skipped_most_steps_is_a_cache_miss(bench, tiny_lm, skipped, is_hit):
    job = bench.train_job(bench.conversations(FACT_ROWS), tiny_lm, max_steps=4)
    folder = bench.store.fetch(model := bench.run(job), bench.scratch())
    record = json.loads(Path(folder, "training.json").read_text())
    for step in record["history"]["steps"][:skipped]:
        step["grad_norm"] = None
    Path(folder, "training.json").write_text(json.dumps(record))
    details = model.details | {"training": model.details["training"] | {"precision": "fp16"}}
    as_of_old = {"artifact": bench.store.publish("model", files_in(folder), details).path}
    bench.store.write_record(f"keys/fine-tune/{job.key.digest}.json", as_of_old)

    found = look_up(bench.store, [job.key])

    assert bool(found.artifact) == is_hit
    assert is_hit or found.reason.endswith("skipped most of its steps")


class Watch(TorchDispatchMode):
    """Counts the bytes that go to the meta device, which stands for a GPU, and refuses to mix it with the CPU."""

    sent = longest = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor) and each.ndim]
        assert len({each.device for each in tensors}) <= 1, operator
        if operator == torch.ops.aten._local_scalar_dense.default and arguments[0].is_meta:
            return False
        result = operator(*arguments, **options or {})
        if operator == torch.ops.aten._to_copy.default and arguments[0].is_cpu and result.is_meta:
            self.sent += arguments[0].nbytes
        return result


def before_it_is_split(bench, dataset, base, **recipe):
    """The first rank's model in a sharded run, which is whole and in RAM, and the training rows."""
    AcceleratorState._reset_state(reset_partial_state=True)
    job, session = bench.train_job(dataset, base, **recipe), Session(bench.scratch(), bench.events.append)
    inputs = train.fetch_inputs(job, bench.store, session, ranks.join(job.hardware))
    rows, loading = inputs.rows("train"), Loading(torch.bfloat16, quantized=job.recipe.quantize != "none")
    return inputs.files.for_training(dataset.info, job.recipe, rows, loading, session), rows


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_the_rounding_check_sends_each_weight_to_the_gpu_once_for_each_precision(bench, tiny_lm, monkeypatch, quantize):
    recipe = {"lora_rank": 4, "lora_targets": ["q_proj"], "quantize": quantize}
    model, rows = before_it_is_split(bench, bench.conversations(FACT_ROWS), tiny_lm, **recipe)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())  # the meta device has none
    monkeypatch.setitem(LOGITS_AT_ONCE, "meta", LOGITS_AT_ONCE["cuda"])

    with Watch() as watch:
        losses = rounding.losses_of_first_rows(model, rows, torch.device("meta"), torch.bfloat16)

    assert losses.is_meta
    assert {each.device.type for each in model.network.parameters()} == {"cpu"}
    weights = sum(each.nbytes for _, each in model.network.named_parameters(remove_duplicate=False))
    assert 2 * weights <= watch.sent < 2.5 * weights


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_the_rounding_check_cuts_the_rows_of_every_kind(bench, request, monkeypatch, sample):
    dataset, base = bench.of_rows(sample.rows(12, 0)), request.getfixturevalue(sample.base)
    model, rows = before_it_is_split(bench, dataset, base, lora_rank=4)
    monkeypatch.setattr(rounding, "_TOKENS", 4)
    lengths = []
    for table in model.network.modules():
        if isinstance(table, torch.nn.Embedding):
            table.register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].shape[1]))

    exact, rounded = rounding.losses_of_first_rows(model, rows, torch.device("cpu"), torch.bfloat16).tolist()

    assert max(lengths) <= 4 < rows.lengths.max()
    assert 0 < exact == pytest.approx(rounded, rel=0.05)


@pytest.fixture
def one_rank():
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = ranks.join(Hardware())
    ranks.init_single_process_group("gloo")
    yield accelerator
    torch.distributed.destroy_process_group()


def test_ddp_holds_the_gradients_once_while_it_accumulates(one_rank):
    network = torch.nn.ModuleDict({"used": torch.nn.Linear(8, 8), "unused": torch.nn.Linear(8, 8)})
    network.forward = network["used"].forward
    strategy = Strategy(one_rank, Layout(strategy="ddp", precision="fp32", micro_batch_tokens=1))
    strategy.prepare(network, Recipe())
    places = set()

    for _ in range(2):
        for last in (False, True):
            with strategy.accumulating(last):
                strategy.backward(strategy.module(torch.ones(8)).sum())
            places.add(network["used"].weight.grad.data_ptr())
        assert network["used"].weight.grad.tolist() == [[2] * 8] * 8
        assert network["unused"].weight.grad is None
        strategy.update(0.1, torch.ones(()))

    assert len(places) == 1


def test_fsdp_gathers_4_bit_weights_as_bytes(bench, tiny_lm, one_rank):
    """On a GPU its copy of a 16-bit tensor turns every NaN into one and the same."""
    model, _ = before_it_is_split(bench, bench.conversations(FACT_ROWS), tiny_lm, lora_rank=4, quantize="nf4")
    layers = [each for each in model.network.modules() if isinstance(each, Linear4bit)]
    before = [layer.weight.data.flatten().clone() for layer in layers]

    strategy_for(one_rank, Layout(strategy="fsdp", precision="bf16", micro_batch_tokens=1)).place(model.network)

    assert len(layers) == 14
    torch.testing.assert_close([layer.weight.full_tensor() for layer in layers], before)


@pytest.mark.parametrize(
    ("size", "dropout", "takes_flash"),
    [(64, 0.1, True), (192, 0.1, True), (224, 0, False), (256, 0, True), (256, 0.1, False), (512, 0, False)],
)
def test_which_heads_get_flash_attention(monkeypatch, size, dropout, takes_flash):
    monkeypatch.setattr(attention, "_has_flash", lambda _: True)
    heads = SimpleNamespace(shape=(9, 4, size), dtype=torch.bfloat16, is_cuda=True, device=None)
    rule, pack = attention.Rule(True, None, 1, dropout), attention.Pack(np.array([4, 5]), torch.device("cpu"))
    assert (attention._choose_kernel(rule, pack, heads, heads) is attention.with_flash) == takes_flash


def test_a_gpu_job_leaves_cudnns_attention_out(monkeypatch, request):
    answers = {"device_count": 1, "set_device": None, "get_arch_list": ["sm_90"], "get_device_capability": (9, 0)}
    answers |= {"get_device_properties": SimpleNamespace(total_memory=2**36), "is_bf16_supported": True}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    request.addfinalizer(lambda: torch.backends.cuda.enable_cudnn_sdp(True))
    assert torch.backends.cuda.cudnn_sdp_enabled()
    ranks.claim_machine(Hardware(device="cuda"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
