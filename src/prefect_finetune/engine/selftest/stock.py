"""The reference: a stock model with its own loss, trained a row at a time in fp32."""

from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from prefect_finetune.engine.loop import Loop
from prefect_finetune.engine.networks import head_of


def load(auto_class: Any, folder: Path | str, loop: Loop) -> Any:
    """Load a model as plain transformers would, in 4 bits if the job is."""
    options = {}
    dtype = torch.float32
    if loop.job.recipe.quantize != "none":
        dtype = loop.strategy.dtype  # from which a weight may round to another of its 16 values than from fp32
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            llm_int8_skip_modules=head_of(loop.model.network),
        )
    network = auto_class.from_pretrained(folder, dtype=dtype, device_map={"": loop.strategy.device}, **options)
    for weight in filter(torch.is_floating_point, network.parameters()):
        weight.data = weight.data.float()
    for layer in network.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # that form has no backward pass
            layer.support_avx512bf16_for_cpu = False
    return network


def inputs_of(loop: Loop, row: int) -> dict[str, torch.Tensor]:
    """One row with its labels, as the stock forward pass takes it."""
    rows: Any = loop.train
    ids = torch.tensor(rows.row(row)[None], dtype=torch.int64)
    if loop.model.network.can_generate():
        labels = ids.masked_fill(torch.tensor(rows.row(row, "answers")) == 0, -100)
    else:
        labels = torch.tensor([int(rows.labels[row])])
    return {"input_ids": ids.to(loop.strategy.device), "labels": labels.to(loop.strategy.device)}


def train(network: Any, loop: Loop) -> tuple[list[float], dict[str, torch.Tensor]]:
    """Take the steps that the loop has taken. Returns their losses, and AdamW's running mean of each gradient."""
    recipe = loop.job.recipe
    losses = []
    trained = {name: each for name, each in network.named_parameters() if each.requires_grad}
    groups = [
        {"params": [each], "weight_decay": recipe.weight_decay if each.ndim > 1 else 0} for each in trained.values()
    ]
    optimizer = torch.optim.AdamW(groups)
    for step, record in enumerate(loop.state.position.steps):
        rows = [inputs_of(loop, row) for row in loop.schedule.batch(step)]
        counts = [(row["labels"] != -100).sum() for row in rows]
        loss: Any = sum(network(**row).loss * count for row, count in zip(rows, counts, strict=True)) / sum(counts)
        loss.backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(trained.values(), recipe.max_grad_norm or torch.inf)
        for group in optimizer.param_groups:
            group["lr"] = record.lr
        if record.grad_norm is not None:  # fp16's scaler skips a step that overflows
            optimizer.step()
        optimizer.zero_grad()
    return losses, {name: optimizer.state[each]["exp_avg"] for name, each in trained.items() if optimizer.state[each]}
