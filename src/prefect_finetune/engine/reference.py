"""The untrained network's outputs, for a loss that compares with them. They are stored for later runs."""

import numpy as np
from accelerate.utils import broadcast_object_list

from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.loop import Loop
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.formatting import counted
from prefect_finetune.keys import reference_key, tokens_key
from prefect_finetune.store import Store
from prefect_finetune.store.artifacts import fetched
from prefect_finetune.store.index import look_up, point

_FILE = "reference.npy"


def attach_references(loop: Loop, inputs: Inputs, store: Store) -> None:
    """Every rank must call this, before a checkpoint changes the weights."""
    job, strategy, session = loop.job, loop.strategy, loop.session
    tokens = tokens_key(job.dataset.id, inputs.files.identity, inputs.max_length)
    # Rounding differs with each of these, and the first step's rewards should be zero.
    arithmetic = {"device": strategy.device.type, "precision": strategy.layout.precision}
    arithmetic |= {"quantize": job.recipe.quantize, "frozen": str(bool(job.recipe.lora_rank))}
    for split, rows in {"train": loop.train, **loop.validation}.items():
        key, first = reference_key(tokens, job.model, split, **arithmetic), strategy.accelerator.is_main_process
        values = None
        if first and (stored := look_up(store, [key]).artifact):
            with fetched(store, stored, _FILE) as file:
                values = np.load(file)
        (rows.reference,) = broadcast_object_list([values])
        if rows.reference is not None:
            session.note(f"Using the stored reference outputs for {split}.")
            continue
        session.note(f"Running the base model over the {counted(len(rows), 'row')} of {split}, as the reference.")
        rows.reference = loop.model.row_outputs(strategy, rows, session.counting(len(rows))).numpy()
        if not np.isfinite(rows.reference).all():
            raise NonFiniteLoss.in_outputs("The base model")
        if first:
            np.save(file := session.folder / _FILE, rows.reference)
            point(store, key, store.publish("encoding", {_FILE: file}, {}))
