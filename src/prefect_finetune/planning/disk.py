"""The disk that a job needs on each machine, what it reads from the store, and how long that and a checkpoint take."""

import math

from prefect_finetune.errors import InputError
from prefect_finetune.formatting import describe_mib
from prefect_finetune.planning.memory import Demand
from prefect_finetune.spec.plans import Offer

_CHECKPOINT_BYTES = 12
"""For each trained weight: itself and AdamW's two moments, in fp32."""
_NETWORK_MIB_PER_SECOND = 500
"""Between one machine and the store. Assumed, not measured."""


def _checkpoint_mib(demand: Demand) -> float:
    return _CHECKPOINT_BYTES * demand.trained / 2**20


def _model_mib(demand: Demand) -> float:
    """With its teacher, if it has one."""
    workload = demand.workload
    width = 0.5 if workload.quantized else demand.file_width
    return (workload.parameters * width + 2 * workload.teacher_parameters) / 2**20


def transfer_mib(demand: Demand, dataset_bytes: int, nodes: int, resumes: bool) -> int:
    """Each node reads the rows, the base model, a checkpoint to resume from, and the trained weights to score them."""
    trained = 4 * demand.trained / 2**20 + (_checkpoint_mib(demand) if resumes else 0)
    return math.ceil(nodes * (dataset_bytes / 2**20 + _model_mib(demand) + trained))


def fetch_seconds(transfer_mib: int, offer: Offer) -> float:
    """The nodes fetch at the same time, and each writes to its disk meanwhile."""
    return transfer_mib / offer.nodes / min(offer.disk_mib_per_second, _NETWORK_MIB_PER_SECOND)


def save_seconds(demand: Demand, offer: Offer) -> float:
    """Each node writes and then uploads its own part."""
    mib = _checkpoint_mib(demand) / offer.nodes
    return round(mib / offer.disk_mib_per_second + mib / _NETWORK_MIB_PER_SECOND)


def require_disk(demand: Demand, offer: Offer) -> int:
    """Return the MiB for the base model and one checkpoint, which a node may have to fetch whole to resume from it."""
    needed = math.ceil(_model_mib(demand) + _checkpoint_mib(demand))
    if offer.disk_mib is not None and needed > offer.disk_mib:
        adapter = ", or set lora_rank" if demand.recipe and not demand.recipe.lora_rank else ""
        raise InputError(
            f"The model and a checkpoint need {describe_mib(needed)} of disk, and there is "
            f"{describe_mib(offer.disk_mib)}. Give it more (TMPDIR, disk_gib, or `aws up --disk-gib`){adapter}."
        )
    return needed
