"""Which layout a job gets on which machine, for models that are far too large to load here."""

from functools import cache

import pytest

from prefect_finetune.engine.workload import shape_of
from prefect_finetune.errors import InputError
from prefect_finetune.kinds.chat.engine.files import ChatFiles
from prefect_finetune.planning.disk import require_disk, save_seconds
from prefect_finetune.planning.layout import choose_layout, with_fewer_exchanges
from prefect_finetune.planning.memory import Demand, Machine
from prefect_finetune.planning.offers import machine_of
from prefect_finetune.spec.compute import Compute, Sharding
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.plans import Offer
from prefect_finetune.spec.references import ModelSource
from prefect_finetune.spec.workload import Workload
from tests.support.language import FACT_ROWS, make_tokenizer

CONFIGS = {
    "pythia-12b": ("gpt_neox", 5120, 36, 40, 20480, 50688),
    "llama-7b": ("llama", 4096, 32, 32, 11008, 32000),
    "llama-1b": ("llama", 2048, 16, 32, 5632, 32000),
}
GPUS = {"A100": 40960, "H100": 81920, "V100": 16384, "T4": 15360, "A10G": 22888}


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    @cache
    def workload(name):
        from transformers import AutoConfig

        kind, *sizes = CONFIGS[name]
        names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")
        AutoConfig.for_model(kind, **dict(zip(names, sizes, strict=True))).save_pretrained(
            folder := tmp_path_factory.mktemp(name)
        )
        make_tokenizer().save_pretrained(folder)
        files = ChatFiles(ModelSource(origin="folder", name=name, version=name), folder)
        count = files.skeleton.num_parameters()
        rows = {"tokens_per_row": 190, "row_deviation": 200, "longest_row": 1024, "answer_share": 0.4}
        shape = shape_of(files, None)
        return Workload(parameters=count, active_parameters=count, max_length=1024, cut={}, shape=shape, **rows)

    return workload


def layout(workload, gpu, gpus, asked=(), deepspeed=True, trains=True, **recipe):
    offer = Offer(instance="machine", gpu=gpu, gpus=gpus, gpu_memory_mib=GPUS[gpu], memory_mib=61_000 * gpus)
    machine = machine_of(offer, Execution(compute=Compute(gpus=gpus)), deepspeed)
    recipe = Recipe(batch_size=8 * gpus, **recipe)
    demand = Demand(workload, recipe if trains else None, quantized=recipe.quantize != "none")
    return choose_layout(demand, machine, Sharding(**dict(asked)), 8192)


def test_the_sizes_come_from_the_config_alone(workload):
    assert workload("pythia-12b").parameters == 11_846_072_320
    assert workload("llama-7b").parameters == 6_738_415_616
    assert Demand(workload("llama-7b"), Recipe(lora_rank=16)).trained == 39_976_960


@pytest.mark.parametrize(("gpu", "expected"), [("A100", ("bf16", "none")), ("V100", ("fp16", "optimizer"))])
def test_dolly_needs_no_edit_between_a100s_and_v100s(workload, gpu, expected):
    chosen = layout(workload("pythia-12b"), gpu, 8, {"strategy": "zero3"})
    assert (chosen.strategy, chosen.precision, chosen.offload) == ("zero3", *expected)
    assert chosen.memory.total_mib == sum(chosen.memory.parts.values()) < GPUS[gpu]


@pytest.mark.parametrize(
    ("model", "gpu", "gpus", "recipe", "expected"),
    [
        ("llama-1b", "H100", 1, {}, ("single", "none", False)),
        ("llama-1b", "H100", 4, {}, ("ddp", "none", False)),
        ("llama-1b", "T4", 4, {}, ("fsdp", "none", False)),
        ("llama-1b", "T4", 1, {}, ("zero2", "optimizer", False)),
        ("llama-7b", "A100", 8, {}, ("fsdp", "none", False)),
        ("llama-7b", "A10G", 1, {"lora_rank": 16}, ("single", "none", False)),
        ("llama-7b", "T4", 4, {"lora_rank": 16}, ("fsdp", "none", False)),
        ("llama-7b", "T4", 1, {"lora_rank": 16, "quantize": "nf4"}, ("single", "none", False)),
        ("pythia-12b", "V100", 8, {}, ("zero3", "optimizer", True)),
    ],
)
def test_auto_takes_the_simplest_that_fits(workload, model, gpu, gpus, recipe, expected):
    chosen = layout(workload(model), gpu, gpus, **recipe)
    assert (chosen.strategy, chosen.offload, chosen.gradient_checkpointing) == expected


def test_qlora_is_split_where_one_gpu_cannot_hold_the_4_bit_weights(workload, monkeypatch):
    monkeypatch.setitem(GPUS, "T4", 7000)
    assert layout(workload("pythia-12b"), "T4", 8, lora_rank=16, quantize="nf4").strategy == "fsdp"


def test_a_job_is_sized_for_the_ram_that_its_container_gets():
    offer = Offer(instance="g5.12xlarge", gpus=4, memory_mib=196_608, reservable_mib=167_116)
    assert machine_of(offer, Execution(compute=Compute(gpus=2)), True).ram_mib == 83_558


def test_the_disk_and_the_time_of_a_checkpoint(workload):
    demand, offer = Demand(workload("pythia-12b"), Recipe()), Offer(instance="machine", disk_mib=170 * 1024)
    assert require_disk(demand, offer) == 158_163
    assert save_seconds(demand, offer) == 542
    assert save_seconds(demand, offer.model_copy(update={"nodes": 2})) == 271
    with pytest.raises(InputError, match=r"need 154 GiB of disk, and there is 100 GiB. .* or set lora_rank"):
        require_disk(demand, offer.model_copy(update={"disk_mib": 100 * 1024}))


def test_a_model_is_split_for_scoring_only_if_it_must_be(workload):
    small, large, split = (layout(workload(name), "A10G", 4, trains=False) for name in reversed(CONFIGS))
    assert [(each.strategy, each.precision) for each in (small, large, split)] == [
        ("ddp", "fp32"),
        ("ddp", "bf16"),
        ("fsdp", "bf16"),
    ]


@pytest.mark.parametrize(
    ("model", "gpu", "gpus", "options", "remedies"),
    [
        ("llama-7b", "T4", 1, {}, ["gpus=2", "lora_rank=16 with quantize=nf4"]),
        ("llama-7b", "A100", 8, {"asked": {"strategy": "ddp"}}, ["leaving strategy", "; lora_rank=16;"]),
        ("llama-1b", "T4", 1, {"deepspeed": False}, ["gpus=2", "prefect-finetune[deepspeed]"]),
    ],
)
def test_a_job_that_cannot_fit_is_told_what_would(workload, model, gpu, gpus, options, remedies):
    with pytest.raises(InputError, match=r"^Training needs an estimated .*weights .*What would fit: ") as refusal:
        layout(workload(model), gpu, gpus, **options)
    assert [remedy for remedy in remedies if remedy not in str(refusal.value)] == []


@pytest.mark.parametrize(
    ("gpu", "gpus", "options", "message"),
    [
        ("A100", 1, {"asked": {"strategy": "fsdp"}}, "strategy: fsdp splits the model between processes"),
        ("A100", 2, {"asked": {"strategy": "zero3"}, "deepspeed": False}, "strategy: this needs DeepSpeed"),
        ("A100", 2, {"asked": {"strategy": "zero3"}, "lora_rank": 4, "quantize": "nf4"}, "strategy: 4-bit weights"),
        ("V100", 8, {"precision": "bf16"}, "precision: this GPU has no bf16"),
    ],
)
def test_what_no_memory_would_allow(workload, gpu, gpus, options, message):
    with pytest.raises(InputError, match=f"^{message}"):
        layout(workload("llama-1b"), gpu, gpus, **options)


def test_the_engine_fits_itself_to_the_memory_that_it_finds(bench, tiny_lm):
    rows = [row | {"completion": row["completion"] * 10} for row in FACT_ROWS * 10]
    job = bench.train_job(bench.conversations(rows, FACT_ROWS), tiny_lm, batch_size=80, max_steps=1, tokens=100_000)

    def on(ram_mib):
        return bench.run(job.model_copy(update={"hardware": job.hardware.model_copy(update={"ram_mib": ram_mib})}))

    roomy = on(100_000).details["training"]["estimated_memory_mib"]
    assert on(roomy - 1).details["training"]["estimated_memory_mib"] < roomy - 1
    with pytest.raises(InputError, match="of RAM at best"):
        on(100)


@pytest.mark.parametrize(
    ("lora_rank", "gpu_mib", "replicas", "reduces_once"),
    [(0, 80_000, 2, True), (0, 40_000, 2, False), (0, 18_000, 1, False), (16, 18_000, 2, True)],
)
def test_fsdp_exchanges_less_where_memory_allows(workload, lora_rank, gpu_mib, replicas, reduces_once):
    demand = Demand(workload("llama-7b"), Recipe(lora_rank=lora_rank))
    machine = Machine(16, True, True, gpu_mib, nodes=2)
    lean = choose_layout(demand, machine, Sharding(strategy="fsdp", gradient_checkpointing=True), 1024)

    layout = with_fewer_exchanges(lean, demand, machine)

    assert (layout.replicas, layout.reduces_once) == (replicas, reduces_once)
    assert lean.memory.total_mib <= layout.memory.total_mib <= 0.9 * gpu_mib
