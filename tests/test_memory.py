"""The trace of a step on fake tensors, and what happens when memory runs out even so."""

import os

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prefect_finetune.engine.lifetimes import Lifetimes
from prefect_finetune.engine.networks import layers_of
from prefect_finetune.engine.selftest.families import FAMILIES
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import OutOfMemory
from prefect_finetune.kinds.chat.engine.objective import ChatObjective
from prefect_finetune.kinds.chat.engine.packing import padded_logits
from prefect_finetune.launch.engine import environment, run_engine
from prefect_finetune.launch.fallback import run_within_memory
from prefect_finetune.planning.layout import choose_layout
from prefect_finetune.planning.memory import Demand, Machine
from prefect_finetune.spec.compute import Sharding
from prefect_finetune.spec.parameters import Recipe
from tests.support.bench import assert_same_steps, history, run_here
from tests.support.language import FACT_ROWS, make_language_model, make_pairs, make_tokenizer


@pytest.mark.parametrize("name", ["llama-4", "qwen-3-moe", "gemma-3", "gemma-4", "gpt-oss", "falcon-h1", "modernbert"])
def test_the_check_builds_the_adapter_and_traces_a_step(bench, tmp_path, data, name):
    family = FAMILIES[name]
    dataset = bench.conversations(FACT_ROWS) if family.chat else bench.dataset(data)
    workload = bench.check(dataset, family.save(tmp_path / "base"), lora_rank=4)
    assert workload.untraced_because is None
    assert workload.trace.padded != family.fast
    assert 0 < workload.trace.checkpointed_peaks[1] < workload.trace.peaks[1]


def test_mpnet_is_traced_on_packed_rows(bench, tmp_path, data):
    workload = bench.check(bench.dataset(data), FAMILIES["mpnet"].save(tmp_path / "base"))
    assert workload.untraced_because is None
    assert not workload.trace.padded


@pytest.mark.parametrize("frozen", [False, True])
def test_the_peak_with_checkpointing_is_that_of_a_step_that_really_checkpoints(tmp_path, frozen):
    folder = make_language_model(tmp_path, num_hidden_layers=6)
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).train()
    for name, parameter in network.named_parameters():
        parameter.requires_grad = not frozen or "embed" in name
        parameter.grad = torch.zeros_like(parameter)

    def step(hooked):
        with Lifetimes(network.parameters()) as lives:
            hooks = [layer.register_forward_pre_hook(lives.enter_layer) for layer in hooked]
            hooks += [layer.register_forward_hook(lives.leave_layer) for layer in hooked]
            padded_logits(network, [np.arange(200)] * 2, torch.arange(9)).sum().backward()
        for hook in hooks:
            hook.remove()
        return lives

    plain = step(layers_of(network))
    Strategy._checkpoint_activations(network)
    assert plain.checkpointed_peak == pytest.approx(step([]).peak, rel=0.1)
    assert plain.checkpointed_peak < plain.peak / 3


def test_a_plan_follows_the_trace_where_the_dimensions_mislead(bench, tmp_path):
    """Gemma 2's eager attention keeps a square for every head, and it caps a quarter of a million logits."""
    AutoConfig.for_model("gemma2", num_hidden_layers=4).save_pretrained(tmp_path / "gemma")
    make_tokenizer().save_pretrained(tmp_path / "gemma")
    (tmp_path / "gemma/model.safetensors").touch()
    dataset = bench.conversations([{"prompt": "q" * 1500, "completion": "a" * 500}] * 4)
    workload = bench.check(dataset, tmp_path / "gemma", lora_rank=16, max_length=None)

    def parts(workload):
        machine, asked = Machine(1, True, True, 80_000), Sharding(gradient_checkpointing=False)
        memory = choose_layout(Demand(workload, Recipe(lora_rank=16, batch_size=4)), machine, asked, 8192).memory
        return (memory.parts["activations"] + memory.parts["logits"]) * 2**20

    assert parts(workload) == pytest.approx(workload.trace.peaks[1], rel=0.01)
    assert parts(workload.model_copy(update={"trace": None})) < 0.7 * parts(workload)


def test_a_step_that_cannot_be_traced_is_named_and_not_refused(glue, monkeypatch, api):
    from prefect_finetune.kinds.classify.engine.objective import ClassifyObjective

    loss = ClassifyObjective.loss
    monkeypatch.setattr(ClassifyObjective, "loss", lambda *arguments: (found := loss(*arguments)) * bool(found > 0))
    messages = []
    monkeypatch.setattr("prefect_finetune.coordinator.approval.log", lambda message, *_: messages.append(message))
    assert glue()["training"]["steps"] == 3
    assert any("A step could not be traced without weights (DataDependent" in message for message in messages)


SMALL_DEVICE = """
import os
import torch
from prefect_finetune.kinds.chat.engine.objective import ChatObjective

def small_device(most, checkpointed_most, loss=ChatObjective.loss, rank=None):
    def limited(model, module, rows, batch, device):
        found = loss(model, module, rows, batch, device)
        room = checkpointed_most if model.network.model.layers[0].gradient_checkpointing else most
        if rows.lengths[batch].sum() > room and os.environ.get("RANK") == rank:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return found
    return limited
"""
exec(SMALL_DEVICE)
ROWS, RECIPE = make_pairs(16), {"max_steps": 4, "batch_size": 8, "tokens": 2048}


@pytest.fixture
def roomy(bench, tiny_lm):
    return history(bench.train(bench.conversations(ROWS), tiny_lm, **RECIPE))["steps"]


@pytest.mark.parametrize(("most", "checkpointing"), [(150, False), (0, True)])
def test_a_step_that_runs_out_is_taken_again_leaner(bench, tiny_lm, roomy, monkeypatch, most, checkpointing):
    monkeypatch.setattr(ChatObjective, "loss", small_device(most, 150))  # noqa: F821
    model = bench.train(bench.conversations(ROWS), tiny_lm, **RECIPE)
    assert_same_steps(model, roomy)
    assert model.details["training"]["gradient_checkpointing"] == checkpointing
    first = next(line for line in bench.notes.splitlines() if line.startswith("Memory ran out in step 1"))
    assert int(first.split("up to ")[1].split()[0]) < 400, "it halves what a batch holds, not what was allowed"


@pytest.mark.parametrize(("asked", "room"), [(None, 0), (False, 150)])
def test_when_nothing_fits_the_job_says_so(bench, tiny_lm, monkeypatch, asked, room):
    monkeypatch.setattr(ChatObjective, "loss", small_device(0, room))  # noqa: F821
    job = bench.train_job(bench.conversations(ROWS), tiny_lm, gradient_checkpointing=asked, **RECIPE)

    def launch(job, listen):
        try:
            return run_here(job, listen)
        except torch.OutOfMemoryError:
            raise OutOfMemory("The engine ran out of memory.") from None

    with pytest.raises(OutOfMemory, match="Even one row at a time does not fit"):
        run_within_memory(job, bench.events.append, launch)


@pytest.mark.sharded
@pytest.mark.parametrize(("strategy", "note"), [("ddp", "is taken again with"), ("fsdp", "It starts again here")])
def test_one_of_two_ranks_runs_out(bench, tmp_path, tiny_lm, roomy, strategy, note):
    planted = f"exec({SMALL_DEVICE!r})\n    ChatObjective.loss = small_device(170, 170, rank='1')"
    (tmp_path / "sitecustomize.py").write_text(f"import os\nif 'RANK' in os.environ:\n    {planted}\n")
    job = bench.train_job(bench.conversations(ROWS), tiny_lm, ranks=2, strategy=strategy, **RECIPE)

    result = run_within_memory(job, bench.events.append, lambda *both: run_engine(*both, {"PYTHONPATH": str(tmp_path)}))

    assert_same_steps(bench.store.load(result["path"]), roomy)
    assert result["training"]["strategy"] == strategy
    assert note in bench.notes


def test_cuda_gets_expandable_segments_unless_the_user_has_settings(bench, data, tiny_model, monkeypatch):
    job, name = bench.train_job(bench.dataset(data), tiny_model, device="cuda"), "PYTORCH_CUDA_ALLOC_CONF"
    monkeypatch.setattr(os, "environ", {})
    assert environment(job, {})[name] == "expandable_segments:True"
    assert environment(job, {name: "max_split_size_mb:64"})[name] == "max_split_size_mb:64"
    assert name not in environment(job, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"})
