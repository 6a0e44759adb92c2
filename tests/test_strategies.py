"""One contract for every way of sharing a model between processes."""

import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from prefect_finetune.engine.selftest.families import FAMILIES
from prefect_finetune.errors import FinetuneError
from prefect_finetune.launch.engine import run_engine
from prefect_finetune.launch.rendezvous import Rendezvous
from prefect_finetune.spec.compute import Checkpointing
from prefect_finetune.store import open_store
from tests.support.bench import Bench, assert_same_steps, history, signal_ranks_at, weights
from tests.support.kinds import rewrites
from tests.support.language import FACT_ROWS, make_pairs, plain_training
from tests.support.processes import command, free_ports
from tests.support.samples import write_rows

pytestmark = pytest.mark.sharded

# 13 rows in batches of 4: an epoch's last batch is one row, which leaves a rank with only a filler.
ROWS = make_pairs(13)
# A limit of 3 clips some steps and not others. DeepSpeed's own default is 1.
RECIPE = {"max_steps": 40, "batch_size": 4, "warmup_steps": 0, "max_grad_norm": 3, "tokens": 100}
IDS = torch.arange(1, 31)[None]


def way(strategy, offload="none"):
    marks = [pytest.mark.deepspeed] * strategy.startswith("zero")
    marks += [pytest.mark.slow] * ((strategy, offload) in [("zero2", "optimizer"), ("zero3", "none")])
    return pytest.param({"strategy": strategy, "offload": offload}, marks=marks, id=f"{strategy}-{offload}")


WAYS = [("ddp",), ("fsdp",), ("zero2",), ("zero3",), ("zero2", "optimizer"), ("zero3", "optimizer")]


@pytest.fixture(scope="module")
def textbook(tiny_lm):
    records, network = plain_training(tiny_lm, ROWS, steps=40, batch_size=4, lr=1e-3, max_grad_norm=3)
    assert min(step["grad_norm"] for step in records) < 3 < max(step["grad_norm"] for step in records)
    return records, network(IDS).logits


def kill(bench, model, **options):
    job = bench.train_job(bench.conversations(ROWS), model, checkpoint_steps=3, **options)
    with pytest.raises(FinetuneError, match="SIGKILL"):
        run_engine(job, signal_ranks_at(8, signal.SIGKILL, saved=6))


def assert_is_the_textbook_model(model, textbook):
    """Only the order of fp32 sums differs, which over 40 steps stays below 1e-4."""
    assert 6 <= model.details["training"]["resumed_from_step"] < 30
    assert_same_steps(model, textbook[0])
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(model.uri)(IDS).logits, textbook[1], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("how", [way(*each) for each in WAYS])
def test_it_is_active_survives_a_kill_and_trains_the_same_model(bench, tmp_path, tiny_lm, textbook, how):
    kill(bench, tiny_lm, ranks=2, **how, **RECIPE)
    newest = max(Path(bench.store.uri).glob("checkpoints/*/*/manifest.json")).parent
    first, second = (sum(file.stat().st_size for file in newest.glob(f"rank-{rank}-*")) for rank in (0, 1))
    assert first == pytest.approx(second, rel=0.1), "each rank writes its own half"
    elsewhere = Bench(tmp_path / "elsewhere")
    shutil.copytree(bench.store.uri, elsewhere.store.uri)

    model = bench.train(bench.conversations(ROWS), tiny_lm, ranks=2, **how, **RECIPE)

    training = model.details["training"]
    assert {name: training[name] for name in how} == how
    assert training["world_size"] == 2
    assert_is_the_textbook_model(model, textbook)
    assert_is_the_textbook_model(elsewhere.train(elsewhere.conversations(ROWS), tiny_lm, **RECIPE), textbook)


def on_two_nodes(job, listen, ranks=4, changes=({}, {})):
    """Each node's job gets its own `changes`. Returns the first node's result."""
    hardware = job.hardware.model_copy(update={"world_size": ranks, "nodes": 2})
    (port,) = free_ports(1)

    def run(node):
        own = job.model_copy(update={"hardware": hardware} | changes[node])
        return run_engine(own, listen, rendezvous=Rendezvous(node, "127.0.0.1", "127.0.0.1", port))

    with ThreadPoolExecutor() as threads:
        first, _ = threads.map(run, range(2))
    return first


def with_half_of_each_matrix(model, half, folder, by_rows=True):
    """The other half of its rows, or of its values, is NaN."""
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    for matrix in (each for each in tensors.values() if each.ndim > 1):
        (matrix if by_rows else matrix.view(-1)).chunk(2)[1 - half].fill_(torch.nan)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def spoil(store, pattern):
    files = list(Path(store, "checkpoints").glob(f"*/{pattern}"))
    assert files
    for file in files:
        file.write_bytes(bytes(file.stat().st_size))


def test_a_rank_reads_only_its_part_of_a_model_and_a_node_only_its_part_of_a_checkpoint(bench, tmp_path, tiny_lm):
    base = shutil.copytree(tiny_lm, tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(tiny_lm, dtype=torch.bfloat16).save_pretrained(base)
    dataset = bench.conversations(ROWS)
    recipe = RECIPE | {"max_steps": 8}
    job = bench.train_job(dataset, base, strategy="fsdp", **recipe)
    halves = [with_half_of_each_matrix(base, node, tmp_path / f"half {node}") for node in range(2)]
    paused = job.model_copy(update={"pause_at": 0.5, "checkpointing": Checkpointing(checkpoint_steps=2)})
    on_two_nodes(paused, print, 2, [{"model": job.model.model_copy(update={"folder": each})} for each in halves])
    stores = [str(shutil.copytree(bench.store.uri, tmp_path / f"store {node}")) for node in range(2)]
    spoil(stores[0], "*/rank-1-*")
    spoil(stores[1], "*/rank-0-*")
    spoil(bench.store.uri, "000000004-*/rank-1-*")

    with_own_parts = on_two_nodes(job, print, 2, [{"store": each} for each in stores])
    after_damage = on_two_nodes(job, print, 2)

    assert with_own_parts["training"]["resumed_from_step"] == 4
    assert after_damage["training"]["resumed_from_step"] == 2
    plain = history(bench.train(dataset, base, **recipe))["steps"]
    assert_same_steps(open_store(stores[0]).load(with_own_parts["path"]), plain)
    assert_same_steps(bench.store.load(after_damage["path"]), plain)


def test_a_zero_3_rank_reads_only_its_part_of_a_model(bench, tmp_path, tiny_lm):
    dataset = bench.conversations(ROWS)
    recipe = RECIPE | {"max_steps": 2}
    job = bench.train_job(dataset, tiny_lm, strategy="zero3", **recipe)
    halves = [with_half_of_each_matrix(tiny_lm, node, tmp_path / f"half {node}", by_rows=False) for node in range(2)]

    done = on_two_nodes(job, print, 2, [{"model": job.model.model_copy(update={"folder": each})} for each in halves])

    assert_same_steps(bench.store.load(done["path"]), history(bench.train(dataset, tiny_lm, **recipe))["steps"])


def test_fsdp_within_nodes_trains_the_same_model_and_writes_each_value_once(bench, tmp_path, tiny_lm, textbook):
    job = bench.train_job(bench.conversations(ROWS), tiny_lm, strategy="fsdp", **RECIPE)
    on_two_nodes(job.model_copy(update={"pause_at": 0.2}), bench.events.append)
    (checkpoint,) = Path(bench.store.uri).glob("checkpoints/*/*/manifest.json")
    values = sum(each.numel() for file in checkpoint.parent.glob("rank-*") for each in load_file(file).values())
    elsewhere = Bench(tmp_path / "elsewhere")
    shutil.copytree(bench.store.uri, elsewhere.store.uri)

    model = bench.store.load(on_two_nodes(job, bench.events.append)["path"])

    assert "sharded within each node, gradients reduced once a step" in bench.notes
    assert values == pytest.approx(3 * model.details["training"]["trained_parameters"], rel=0.01)
    assert_is_the_textbook_model(model, textbook)
    assert_is_the_textbook_model(elsewhere.train(elsewhere.conversations(ROWS), tiny_lm, **RECIPE), textbook)


def test_reducing_once_a_step_passes_over_layers_that_text_never_reaches(bench, tmp_path):
    """In 16 bits, and with several micro-batches for each rank."""
    base = FAMILIES["gemma-3"].save(tmp_path / "base")
    dataset = bench.conversations(ROWS)
    recipe = {"max_steps": 2, "batch_size": 12, "tokens": 50}
    plain = bench.train(dataset, base, **recipe)

    model = bench.train(dataset, base, ranks=2, strategy="fsdp", precision="bf16", **recipe)

    assert "gradients reduced once a step" in bench.notes
    assert_same_steps(model, history(plain)["steps"], tolerance=0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="the fork servers keep the record")
@pytest.mark.parametrize("how", [way("ddp"), way("fsdp"), way("zero3")])
def test_no_rank_of_any_job_leaves_with_a_collective_after_its_last_barrier(bench, tiny_lm, last_collectives, how):
    dataset = bench.conversations(FACT_ROWS)
    job = bench.train_job(dataset, tiny_lm, ranks=2, max_steps=2, **how)
    bench.result(job.model_copy(update={"pause_at": 0.5}))
    model = bench.run(job)
    if how["strategy"] != "zero3":  # which only trains
        bench.evaluate(dataset, model, ranks=2, strategy=how["strategy"], max_new_tokens=2)
        bench.predict([{"prompt": "Hello"}], model, ranks=2, strategy=how["strategy"], max_new_tokens=2)

    ranks = 4 if how["strategy"] == "zero3" else 8
    assert [names[-1] for names in last_collectives()] == ["gloo:barrier"] * ranks


@pytest.mark.deepspeed
def test_a_checkpoint_moves_between_strategies_and_to_ranks_that_divide_no_tensor(bench, tiny_lm, textbook):
    kill(bench, tiny_lm, ranks=3, strategy="fsdp", gradient_checkpointing=True, **RECIPE)
    model = bench.train(
        bench.conversations(ROWS), tiny_lm, ranks=3, strategy="zero3", gradient_checkpointing=True, **RECIPE
    )
    assert_is_the_textbook_model(model, textbook)


@pytest.mark.deepspeed
def test_zeros_own_process_group_waits_as_long_as_ours(tmp_path):
    script = """
import torch
from prefect_finetune.engine.strategy import ranks, strategy_for
from prefect_finetune.spec.jobs import Hardware
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.plans import Layout
zero = strategy_for(ranks.join(Hardware()), Layout(strategy="zero2", precision="fp32", micro_batch_tokens=1))
zero.prepare(torch.nn.Linear(2, 2), Recipe())
print(zero.module.seq_data_parallel_group._get_backend(zero.device).options._timeout)
"""
    done = command(sys.executable, "-c", script, DS_ACCELERATOR="cpu")
    assert done.out.splitlines()[-1] == "2:00:00", done.err


@pytest.mark.deepspeed
def test_one_process_can_offload(bench, tiny_lm, textbook):
    model = bench.train(bench.conversations(ROWS), tiny_lm, strategy="zero2", offload="optimizer", **RECIPE)
    assert_same_steps(model, textbook[0])


@pytest.mark.parametrize("how", [way("fsdp"), way("zero3")])
def test_a_sharded_regression_adapter_is_the_plain_one(bench, tmp_path, tiny_model, how):
    write_rows(tmp_path / "rows.jsonl", [{"text": "red cat " * n, "score": 1000.5 + n} for n in range(1, 25)])
    dataset, recipe = bench.dataset(tmp_path / "rows.jsonl", task=None), {"lora_rank": 4, "dropout": 0, "max_steps": 6}
    plain = bench.train(dataset, tiny_model, **recipe)

    model = bench.train(dataset, tiny_model, ranks=2, **how, **recipe)

    assert_same_steps(model, history(plain)["steps"], tolerance=1e-3)  # its losses are in the data's units
    torch.testing.assert_close(weights(model), weights(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("how", [way("fsdp"), way("zero2"), way("zero3")])
def test_a_head_that_differs_from_the_embeddings_is_split_and_stored(bench, tiny_t5, how):
    dataset = bench.of_rows(rewrites(8, 0))
    recipe = {"max_steps": 3, "dropout": 0}
    plain = bench.train(dataset, tiny_t5, **recipe)

    model = bench.train(dataset, tiny_t5, ranks=2, **how, **recipe)

    assert "lm_head.weight" in weights(plain)
    assert_same_steps(model, history(plain)["steps"])
    torch.testing.assert_close(weights(model), weights(plain), atol=1e-3, rtol=0)


def test_split_4_bit_weights_train_and_score_as_whole_ones(bench, tiny_lm):
    dataset = bench.conversations(ROWS)
    recipe = RECIPE | {"max_steps": 8, "lora_rank": 4, "lora_targets": ["q_proj", "up_proj"], "quantize": "nf4"}
    whole = bench.train(dataset, tiny_lm, **recipe)

    model = bench.train(dataset, tiny_lm, ranks=2, strategy="fsdp", **recipe)

    assert_same_steps(model, history(whole)["steps"])
    torch.testing.assert_close(weights(model), weights(whole), atol=1e-4, rtol=0)
    one, split = (
        bench.evaluate(dataset, model, max_new_tokens=2, **how) for how in ({}, {"ranks": 2, "strategy": "fsdp"})
    )
    assert split.details["metrics"]["validation"] == pytest.approx(one.details["metrics"]["validation"], rel=1e-4)


@pytest.mark.parametrize("how", [way("fsdp"), way("zero2"), way("zero3")])
def test_bf16_stays_near_fp32(bench, tiny_lm, how):
    """bf16 keeps 8 bits, so about one part in a hundred is all that can be asked."""
    rank = 0 if how["strategy"] == "zero3" else 4
    dataset, recipe = bench.conversations(ROWS), RECIPE | {"max_steps": 8, "lora_rank": rank}
    plain = bench.train(dataset, tiny_lm, **recipe)
    model = bench.train(dataset, tiny_lm, ranks=2, precision="bf16", **how, **recipe)
    assert_same_steps(model, history(plain)["steps"], tolerance=0.02)
    assert {tensor.dtype for tensor in weights(model).values()} == {torch.float32}


@pytest.mark.parametrize("rank", [0, 4])
def test_a_model_that_is_split_scores_and_answers_as_a_whole_one(bench, tiny_lm, rank):
    dataset = bench.conversations(FACT_ROWS, FACT_ROWS[:5])
    model = bench.train(dataset, tiny_lm, lora_rank=rank, max_steps=60, lr=1e-2)
    whole = bench.evaluate(dataset, model, max_new_tokens=16)

    split = bench.evaluate(dataset, model, ranks=2, strategy="fsdp", max_new_tokens=16)

    for name in ("metrics", "baseline"):
        assert split.details[name]["validation"] == pytest.approx(whole.details[name]["validation"], rel=1e-4)
    assert Path(split.uri, "answers.json").read_text() == Path(whole.uri, "answers.json").read_text()
