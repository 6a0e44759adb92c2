"""Choosing the simplest layout that fits a machine, or saying what would fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from prefect_finetune.errors import InputError
from prefect_finetune.formatting import describe_mib
from prefect_finetune.planning.memory import Demand, Machine, estimate
from prefect_finetune.spec.compute import Sharding
from prefect_finetune.spec.plans import Layout, Memory, describe_parts

INSTALL_DEEPSPEED = "pip install 'prefect-finetune[deepspeed]'"

_HEADROOM = 0.9
_FEWEST_TOKENS = 1024
"""Below this a GPU waits more than it works, so the next layout is tried first."""
_LARGEST_IN_FP32 = 2_000_000_000


def choose_precision(asked: str, device: str, bf16: bool, takes_fp16: bool = True) -> str:
    if asked == "auto":
        return "bf16" if bf16 else "fp16" if device == "cuda" and takes_fp16 else "fp32"
    if asked == "fp16" and device == "cpu":
        raise InputError("precision: fp16 needs a GPU. Use bf16, fp32 or auto.")
    if asked == "bf16" and device == "cuda" and not bf16:
        raise InputError("precision: this GPU has no bf16. Use fp16, fp32 or auto.")
    return asked


def _precision(demand: Demand, machine: Machine) -> str:
    asked = demand.recipe.precision if demand.recipe else demand.precision
    # A score should not depend on the machine, so only a model that is dear to run in fp32 is not.
    largest = max(demand.workload.parameters, demand.workload.teacher_parameters)
    if asked == "auto" and not demand.recipe and largest <= _LARGEST_IN_FP32:
        return "fp32"
    return choose_precision(asked, "cuda" if machine.on_gpus else "cpu", machine.bf16, demand.workload.takes_fp16)


def require_possible(asked: Sharding, ranks: int, quantized: bool, deepspeed: bool) -> None:
    """Refuse what no amount of memory would allow."""
    name = "strategy" if asked.strategy != "auto" else "offload"
    if quantized and asked.needs_zero:
        raise InputError(f"{name}: 4-bit weights do not work with ZeRO. Set strategy=fsdp, or quantize=none.")
    if asked.strategy == "fsdp" and ranks == 1:
        raise InputError(
            "strategy: fsdp splits the model between processes, and there is one. Raise gpus or processes."
        )
    if asked.needs_zero and not deepspeed:
        raise InputError(f"{name}: this needs DeepSpeed, which is not installed. Run: {INSTALL_DEEPSPEED}")


def _strategies(demand: Demand, machine: Machine, asked: Sharding) -> Iterator[tuple[str, str]]:
    """Yield each possible strategy with its offload, simplest first."""
    can_shard = not (demand.recipe and demand.recipe.has_lean_optimizer)
    ways = [("ddp", "none"), ("fsdp", "none")] if machine.ranks > 1 and can_shard else [("ddp", "none")]
    ranks_differ = machine.ranks > 1 and demand.shape.has_separate_experts
    if ranks_differ and asked.needs_zero:
        raise InputError(
            "strategy: ZeRO needs every process to use the same weights, and this model's experts are chosen token "
            "by token. Set strategy=fsdp, with no offload."
        )
    if demand.recipe and machine.deepspeed and can_shard and not (demand.quantized or ranks_differ):
        ways += [(name, "none") for name in ("zero2", "zero3") if name == asked.strategy]
        if machine.on_gpus or asked.offload == "optimizer":  # RAM is all that a CPU has anyway
            ways += [("zero2", "optimizer"), ("zero3", "optimizer")]
    for strategy, offload in ways:
        if asked.strategy in ("auto", strategy) and asked.offload in ("auto", offload):
            yield "single" if (strategy, machine.ranks) == ("ddp", 1) else strategy, offload


def _enough_tokens(demand: Demand, machine: Machine) -> int | None:
    """What keeps a CPU busy. More would only take memory, unless each pass has a cost for every trained weight."""
    if machine.on_gpus or (demand.shape.vocabulary and not demand.recipe):  # an answer grows by a token at a time
        return None
    return 2048 if demand.recipe and not demand.recipe.lora_rank else 1024


def _checkpointing(demand: Demand, asked: Sharding) -> bool | None:
    """Return whether to recompute activations, or None where memory decides."""
    if not demand.recipe:
        return False
    if asked.gradient_checkpointing and not demand.shape.can_checkpoint:
        raise InputError("gradient_checkpointing: this model has none. Set it to false.")
    return asked.gradient_checkpointing if demand.shape.can_checkpoint else False


def _layouts(demand: Demand, machine: Machine, asked: Sharding, tokens: int) -> Iterator[Layout]:
    longest = demand.workload.longest_row
    precision = _precision(demand, machine)
    budgets = [min(tokens, _enough_tokens(demand, machine) or tokens)]
    while budgets[-1] > longest:
        budgets.append(max(budgets[-1] // 2, longest))
    large = [budget for budget in budgets if budget >= min(budgets[0], _FEWEST_TOKENS)]
    wanted = _checkpointing(demand, asked)
    savings = [(False, large), (True, budgets)] if wanted is None else [(wanted, budgets)]
    for strategy, offload in _strategies(demand, machine, asked):
        for recompute, sizes in savings:
            for size in sizes:
                layout = Layout(
                    strategy=strategy,
                    precision=precision,
                    micro_batch_tokens=size,
                    offload=offload,
                    gradient_checkpointing=recompute,
                )
                yield layout.model_copy(update={"memory": estimate(demand, layout, machine)})


def _load(memory: Memory | None, machine: Machine) -> float:
    """The share of the machine's scarcest memory that is used."""
    assert memory
    shares = [(memory.total_mib, machine.gpu_mib if machine.on_gpus else None), (memory.ram_mib, machine.ram_mib)]
    return max((needed / there for needed, there in shares if there), default=0)


def _best(demand: Demand, machine: Machine, asked: Sharding, tokens: int) -> Layout | None:
    """The first with room to spare, else the leanest."""
    layouts = list(_layouts(demand, machine, asked, tokens))
    roomy = (layout for layout in layouts if _load(layout.memory, machine) <= _HEADROOM)
    return next(roomy, None) or min(layouts, key=lambda layout: _load(layout.memory, machine), default=None)


def _remedies(demand: Demand, machine: Machine, asked: Sharding, tokens: int) -> Iterator[str]:
    def fits(demand: Demand = demand, machine: Machine = machine, asked: Sharding = asked) -> bool:
        layout = _best(demand, machine, asked, tokens)
        return layout is not None and _load(layout.memory, machine) <= _HEADROOM

    def with_recipe(**changes: Any) -> Demand:
        recipe = demand.recipe.model_copy(update=changes) if demand.recipe else None
        return replace(demand, recipe=recipe, quantized=demand.quantized or "quantize" in changes)

    free = Sharding()
    if asked != free and fits(asked=free):
        yield "leaving strategy, offload and gradient_checkpointing unset"
    nodes = machine.nodes
    here = machine.ranks // machine.nodes
    if machine.on_gpus:
        more = [(f"gpus={n}", replace(machine, ranks=n * nodes, ram_mib=None)) for n in (2, 4, 8) if n > here]
        more += [(f"gpus=8 with nodes={n}", replace(machine, ranks=8 * n, nodes=n, ram_mib=None)) for n in (2, 4, 8)]
        yield from islice((name for name, larger in more if larger.ranks > machine.ranks and fits(machine=larger)), 1)
    elif here > 1 and fits(machine=replace(machine, ranks=nodes), asked=free):
        yield "gpus=1" if machine.emulates_gpus else "processes=1"
    if not machine.deepspeed and fits(machine=replace(machine, deepspeed=True)):
        yield f"offloading the optimizer ({INSTALL_DEEPSPEED})"
    if recipe := demand.recipe:
        if recipe.has_lean_optimizer and fits(with_recipe(optimizer=None)):
            yield "optimizer=adamw, which can be sharded"
        if not recipe.lora_rank and fits(with_recipe(lora_rank=16)):
            yield "lora_rank=16"
        elif not demand.quantized and fits(with_recipe(lora_rank=recipe.lora_rank or 16, quantize="nf4"), asked=free):
            yield "quantize=nf4" if recipe.lora_rank else "lora_rank=16 with quantize=nf4"
    elif _precision(demand, machine) == "fp32" and fits(replace(demand, precision="bf16"), replace(machine, bf16=True)):
        yield "precision=bf16"
    for length in (2048, 1024, 512, 256):
        shorter = demand.workload.model_copy(update={"longest_row": length})
        if length < demand.workload.longest_row and fits(replace(demand, workload=shorter)):
            yield f"max_length={length}"
            break


def choose_layout(demand: Demand, machine: Machine, asked: Sharding, tokens: int) -> Layout:
    """`tokens` is the most that a micro-batch may hold."""
    demand = replace(demand, quantized=demand.quantized or demand.workload.quantized)
    require_possible(asked, machine.ranks, demand.quantized, machine.deepspeed)
    layout = _best(demand, machine, asked, tokens)
    if not layout:
        raise InputError("optimizer: only adamw can be sharded or offloaded. Leave it out, or strategy and offload.")
    assert layout.memory
    memory = layout.memory
    if _load(memory, machine) <= 1:
        return layout
    if machine.on_gpus and machine.gpu_mib and memory.total_mib > machine.gpu_mib:
        needed = memory.total_mib
        there = machine.gpu_mib
        where = "on each GPU"
    else:
        needed = memory.ram_mib
        there = machine.ram_mib or 0
        where = "of RAM"
    remedies = [*_remedies(demand, machine, asked, tokens), f"a machine with {describe_mib(needed)} {where}"]
    raise InputError(
        f"{'Training' if demand.recipe else 'Running the model'} needs an estimated {describe_mib(needed)} {where} "
        f"at best ({layout}; {describe_parts(memory)}), and there is {describe_mib(there)}. "
        f"What would fit: {'; '.join(remedies)}."
    )


def with_fewer_exchanges(layout: Layout, demand: Demand, machine: Machine) -> Layout:
    """Spend the memory that FSDP leaves: first to keep its traffic within nodes, then to reduce once a step."""
    if layout.strategy != "fsdp":
        return layout
    changes: list[dict[str, Any]] = []
    if machine.ranks > machine.nodes:
        changes.append({"replicas": machine.nodes})
    if demand.recipe:
        changes.append({"reduces_once": True})
    for change in changes:
        roomier = layout.model_copy(update=change)
        memory = estimate(demand, roomier, machine)
        if _load(memory, machine) <= _HEADROOM:
            layout = roomier.model_copy(update={"memory": memory})
    return layout


def leaner_layouts(layout: Layout, demand: Demand, machine: Machine, asked: Sharding) -> Iterator[Layout]:
    """What to try, in turn, when memory runs out: smaller micro-batches down to one row, then checkpointing."""
    longest = demand.workload.longest_row
    while layout.micro_batch_tokens > longest:
        held = demand.tokens(layout.micro_batch_tokens, machine.ranks)  # halving more than that would change nothing
        layout = layout.model_copy(update={"micro_batch_tokens": max(longest, held // 2)})
        yield layout
    if _checkpointing(demand, asked) is None and not layout.gradient_checkpointing:
        yield layout.model_copy(update={"gradient_checkpointing": True})
