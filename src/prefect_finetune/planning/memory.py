"""The peak memory of a job in one layout, from the model's dimensions and the rows' lengths."""

import math
from dataclasses import dataclass, replace

from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.plans import Layout, Memory
from prefect_finetune.spec.workload import Shape, Workload

ZERO_BUCKET = 50_000_000
"""The most values that DeepSpeed gathers, reduces or steps at once."""
LOGITS_AT_ONCE = {"cpu": 2**18, "cuda": 2**26}
"""The most that the loss turns into fp32 at once. On a CPU, what stays in its cache."""
HEAD_ROWS = {"cpu": 256, "cuda": 1024}
"""The tokens that go through a frozen head at once. Each part reads the whole head, so it must be worth that."""
KEPT_ATTENTION_TOKENS = 512
"""Up to this length, a CPU that trains in bf16 keeps a row's attention weights, which saves time."""

_MIB = 2**20
_PROCESS = 800 * _MIB
"""With torch's default build. Its CPU build takes about 180 MiB less."""
_BF16_KERNELS = 950 * _MIB
"""On a CPU with bf16, oneDNN keeps a kernel for each of the last 1,024 shapes of a product."""
_CUDA_CONTEXT = 1024 * _MIB
_CUDA_PROCESS = 2048 * _MIB
_NF4_BYTES = 0.52
_NF4_SCALE_BYTES = 0.02
"""The part of that which every rank keeps whole."""
# Norms, rotations and activation functions keep more than what enters and leaves the linear layers.
_KEPT = 1.15


@dataclass(frozen=True)
class Machine:
    ranks: int
    on_gpus: bool
    bf16: bool
    gpu_mib: int | None = None
    ram_mib: int | None = None
    deepspeed: bool = True
    nodes: int = 1
    """The ranks are those of all nodes, and the RAM is that of one."""
    emulates_gpus: bool = False


@dataclass(frozen=True)
class Demand:
    """A job. Without a recipe it only runs the model."""

    workload: Workload
    recipe: Recipe | None = None
    precision: str = "auto"
    quantized: bool = False
    file_width: int = 2
    """The bytes of each weight in the model's files. Most large models are stored in 16 bits, and ours in fp32."""

    @property
    def shape(self) -> Shape:
        assert self.workload.shape
        return self.workload.shape

    @property
    def trained(self) -> int:
        if not self.recipe or not self.recipe.lora_rank:
            return self.workload.parameters - self.shape.tower_parameters if self.recipe else 0
        shape = self.shape
        return self.recipe.lora_rank * (shape.adapted_inputs + shape.adapted_outputs) + shape.head_parameters

    def tokens(self, budget: int, ranks: int) -> int:
        """Return the size of the largest micro-batch that is likely to occur."""
        workload = self.workload
        if not self.recipe:
            return max(min(budget, workload.held_out_tokens or budget), workload.longest_row)
        rows = math.ceil(self.recipe.batch_size / ranks)
        most = rows * max(workload.longest_row, math.ceil(workload.tokens_per_row))  # a chat may be read many times
        packed = not workload.trace.padded if workload.trace else bool(self.shape.vocabulary)
        if packed:
            likely = rows * workload.tokens_per_row + 3 * math.sqrt(rows) * workload.row_deviation
            most = min(most, round(likely))
        return max(min(budget, most), workload.longest_row)


def _weights(demand: Demand, width: int) -> float:
    """Return the bytes of the weights that are not trained."""
    if demand.recipe and not demand.recipe.lora_rank:
        return 4 * demand.shape.tower_parameters
    packed = demand.shape.linear_parameters if demand.quantized else 0
    return packed * _NF4_BYTES + (demand.workload.parameters - packed) * width


def _optimizer(demand: Demand) -> float:
    """Return the bytes of an unsharded optimizer. Adafactor keeps next to nothing, but works on whole copies."""
    name = demand.recipe.optimizer if demand.recipe else None
    shape = demand.shape
    if name == "adafactor":
        return 8 * min(shape.largest_tensor, demand.trained)
    in_8_bits = min(shape.linear_parameters, demand.trained) if name == "adamw_8bit" else 0
    return 8 * demand.trained - 6 * in_8_bits


def _states(demand: Demand, layout: Layout, ranks: int, width: int) -> tuple[dict[str, float], float]:
    """Bytes that do not depend on the rows: on the device by part, and offloaded from it."""
    shape = demand.shape
    trained = demand.trained
    frozen = _weights(demand, width)
    outside_layers = demand.workload.parameters - shape.layers * shape.layer_parameters
    gathered = outside_layers + 2 * shape.layer_parameters
    if layout.strategy in ("single", "ddp"):
        copies = trained * width if width < 4 else 0  # autocast's
        return {"weights": frozen + 4 * trained + copies, "gradients": 4 * trained, "optimizer": _optimizer(demand)}, 0
    if layout.strategy == "fsdp":
        scales = shape.linear_parameters * _NF4_SCALE_BYTES if demand.quantized else 0
        shards = ranks // layout.replicas
        return {
            "weights": scales + (frozen - scales + 4 * trained) / shards,
            "gradients": 4 * trained / shards + (4 * trained if layout.reduces_once else 0),
            "optimizer": 8 * trained / shards,
            "buffers": gathered * width + min(trained, gathered) * (width + 4),
        }, 0
    # DeepSpeed computes with one copy of the weights, and the optimizer has another in fp32.
    bucket = max(min(ZERO_BUCKET, trained), shape.largest_tensor if trained > shape.linear_parameters else 0)
    parts = {
        "weights": (frozen + width * trained) / (ranks if layout.splits_weights else 1),
        "buffers": bucket * (2 * width + 4) + (gathered * width if layout.splits_weights else 0),
    }
    if layout.offload != "none":
        return parts, (16 + width) * trained / ranks
    gradients = width if layout.splits_weights or width == 4 else width + 4
    return parts | {"gradients": gradients * trained / ranks, "optimizer": 12 * trained / ranks}, 0


def _kept_attention(shape: Shape, length: int, width: int) -> int:
    """Bytes per token on a CPU. With dropout, it keeps the weights, their mask and their product."""
    if shape.dropout_heads:
        return 12 * shape.dropout_heads * length
    return width * shape.heads * min(length, KEPT_ATTENTION_TOKENS) if width < 4 else 0


def _logits(demand: Demand, tokens: int, width: int, device: str) -> float:
    # The fullest micro-batch has more answer tokens than the average one.
    rows = tokens * min(1, 1.25 * demand.workload.answer_share)
    copies = 1 + bool(demand.recipe)
    trace = demand.workload.trace
    if demand.recipe and demand.recipe.lora_rank and trace and not trace.padded:
        rows = min(rows, HEAD_ROWS[device])
    count = rows * demand.shape.vocabulary
    return count * width * copies + 8 * min(count, LOGITS_AT_ONCE[device])


def _kept_per_token(demand: Demand, layout: Layout, width: int) -> float:
    """Estimate the activations' bytes from the network's dimensions, for when there is no trace."""
    shape = demand.shape
    recipe = demand.recipe
    per_token = _KEPT * shape.activations * width
    if not recipe:
        return per_token / shape.layers + shape.cache * width
    if recipe.lora_dropout:
        per_token += shape.adapted_inputs * 2 * width
    if layout.gradient_checkpointing:
        return 2 * per_token / shape.layers + 4 * shape.hidden * shape.layers
    return per_token


def _activations(demand: Demand, layout: Layout, machine: Machine, width: int) -> dict[str, float]:
    shape = demand.shape
    trace = demand.workload.trace
    tokens = demand.tokens(layout.micro_batch_tokens, machine.ranks)
    if demand.recipe and trace and trace.width == width:
        traced = [_logits(demand, each, width, "cuda") for each in trace.tokens]
        kept = trace.peak(tokens, layout.gradient_checkpointing) - trace.at(tokens, traced)
    else:
        kept = tokens * _kept_per_token(demand, layout, width)
    logits = _logits(demand, tokens, width, "cuda" if machine.on_gpus else "cpu")
    if demand.recipe and not machine.on_gpus:
        attention = tokens * _kept_attention(shape, demand.workload.longest_row, width)
        kept += 2 * attention / shape.layers if layout.gradient_checkpointing else attention
    return {"activations": max(kept, 0), "logits": max(logits + min(kept, 0), 0)}


def _teacher(demand: Demand, layout: Layout, machine: Machine, width: int) -> float:
    """Every rank holds all of it. Its logits and the student's are kept whole, and so is their gradient."""
    workload = demand.workload
    if not workload.teacher_parameters:
        return 0
    answers = demand.tokens(layout.micro_batch_tokens, machine.ranks) * min(1, 1.25 * workload.answer_share)
    return width * (workload.teacher_parameters + (2 + bool(demand.recipe)) * answers * demand.shape.vocabulary)


def estimate(demand: Demand, layout: Layout, machine: Machine) -> Memory:
    width = 4 if layout.precision == "fp32" else 2
    parts, offloaded = _states(demand, layout, machine.ranks, width)
    # Training also scores the held-out rows, whose micro-batches no batch size bounds.
    phases = [_activations(each, layout, machine, width) for each in (demand, replace(demand, recipe=None))]
    parts |= max(phases, key=lambda phase: sum(phase.values()))
    parts["teacher"] = _teacher(demand, layout, machine, width)
    # The first rank reads the whole model before it is split, and gathers it for the export.
    whole = 0 if layout.strategy in ("single", "ddp") else _weights(demand, width) + 4 * demand.trained
    here = machine.ranks / machine.nodes
    if machine.on_gpus:
        parts["runtime"] = _CUDA_CONTEXT
        ram = here * (_CUDA_PROCESS + offloaded) + whole
    else:
        parts |= {"offloaded": offloaded, "runtime": _PROCESS + (_BF16_KERNELS if machine.bf16 and width == 2 else 0)}
        passing = parts["activations"] + parts["logits"]
        ram = here * (sum(parts.values()) - passing) + max(here * passing, whole)
    rounded = {name: math.ceil(size / _MIB) for name, size in parts.items() if size}
    return Memory(parts=rounded, total_mib=sum(rounded.values()), ram_mib=math.ceil(ram / _MIB))
