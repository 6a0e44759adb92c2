"""A model's outputs for every row of a split, shared out over the ranks."""

from collections.abc import Callable

import numpy as np
import torch
from accelerate import Accelerator

from prefect_finetune.engine.batches import deal
from prefect_finetune.engine.model import Classifier
from prefect_finetune.engine.rows import Rows
from prefect_finetune.engine.strategy import sum_over_ranks


@torch.no_grad()
def logits_of(
    accelerator: Accelerator,
    model: Classifier,
    rows: Rows,
    token_budget: int,
    on_rows: Callable[[int], None] | None = None,
) -> torch.Tensor:
    """[rows, labels] in the data's order of rows and of labels, the same on every rank.

    Each row belongs to one rank, which fills in its line; the others leave zeros, and the tables are summed.
    """
    model.network.eval()
    logits = torch.zeros(len(rows), len(model.outputs), device=accelerator.device)
    hands = deal(np.arange(len(rows)), rows.lengths, accelerator.num_processes, token_budget)
    for micro_batch in hands[accelerator.process_index]:
        output = model.network(**rows.inputs(micro_batch, accelerator.device)).logits
        logits[torch.from_numpy(micro_batch).to(accelerator.device)] = model.read(output)
        if on_rows:
            on_rows(len(micro_batch))
    return sum_over_ranks(accelerator, logits)
