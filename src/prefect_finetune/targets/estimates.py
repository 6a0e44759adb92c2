"""How long a job will take on a machine: from earlier runs where there are any, else from a rule of thumb."""

from dataclasses import dataclass
from statistics import median

from prefect_finetune.spec.orders import Order
from prefect_finetune.spec.plans import Offer, is_gpu
from prefect_finetune.spec.references import ModelRef, Record
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Store

_TIMINGS = "timings.json"
_TIMINGS_KEPT = 200

# NVIDIA's published peaks for dense 16-bit arithmetic, in TFLOP/s, and the share of them that is assumed.
_PEAKS = {"T4": 65, "A10G": 70, "L4": 121, "A100": 312, "L40S": 362, "H100": 989, "H200": 989, "B200": 2250}
_SHARE_OF_PEAK = 0.15
_FLOPS_PER_VCPU = 5e10
_SHORTEST_STEP_SECONDS = 0.03
_LOADING_SECONDS = 20
_WRITING_COST = 10
"""Of a token that is written, to one that is read: writing waits on memory."""


@dataclass(frozen=True)
class Work:
    """What is left of an order."""

    order: Order
    workload: Workload
    steps: int

    @property
    def _forward_flops_per_row(self) -> float:
        return 2 * self.workload.active_parameters * self.workload.tokens_per_row

    @property
    def training_flops(self) -> float:
        recipe, splits = self.order.recipe, self.order.dataset.info.splits
        rows = self.steps * min(recipe.batch_size, splits["train"].rows) if recipe else 0
        return 3 * self._forward_flops_per_row * rows

    @property
    def scoring_flops(self) -> float:
        recipe, info = self.order.recipe, self.order.dataset.info
        epochs = self.steps / recipe.steps_per_epoch(info.splits["train"].rows) if recipe else 0
        rows = sum(info.splits[name].rows * (1 + epochs * (name in info.validation)) for name in info.held_out)
        if predicting := self.order.predicting:
            rows *= predicting.samples
        if not info.is_chat:
            return self._forward_flops_per_row * rows
        twice = 2 if recipe or self.order.model.base else 1  # the base model is scored too
        answers = rows if predicting else twice * self.order.scoring.answers * len(info.held_out)
        written = answers * (predicting.max_new_tokens if predicting else self.order.scoring.answer_tokens)
        return (
            self._forward_flops_per_row * rows * twice + 2 * self.workload.active_parameters * written * _WRITING_COST
        )


class Timing(Record):
    target: str
    instance: str
    device_name: str
    gpus: int
    model: str
    flops_per_second: float


def read_timings(store: Store) -> list[Timing]:
    return [Timing.model_validate(entry) for entry in (store.read_record(_TIMINGS) or {}).get("runs", [])]


def record_timing(store: Store, order: Order, target: str, offer: Offer, model: ModelRef, workload: Workload) -> None:
    training = model.training
    if model.cached or training.emulated or not training.seconds:
        return
    timing = Timing(
        target=target,
        instance=offer.instance,
        device_name=training.device_name,
        gpus=training.world_size if training.device == "cuda" else 0,
        model=order.model.version,
        flops_per_second=Work(order, workload, training.steps).training_flops / training.seconds,
    )
    timings = [*read_timings(store), timing][-_TIMINGS_KEPT:]
    store.write_record(_TIMINGS, {"runs": [entry.model_dump() for entry in timings]})


def estimate(work: Work, target: str, offer: Offer, timings: list[Timing]) -> tuple[float | None, str]:
    """Seconds on the machine, and what that figure rests on."""
    gpus = (work.order.execution.compute.gpus or 0) * offer.nodes

    def same_hardware(timing: Timing) -> bool:
        same_gpu = bool(gpus and offer.gpu and is_gpu(offer.gpu, timing.device_name))
        return bool(timing.gpus) == bool(gpus) and (
            same_gpu or (timing.target, timing.instance) == (target, offer.instance)
        )

    similar = list(filter(same_hardware, timings))
    alike = [timing for timing in similar if (timing.model, timing.gpus) == (work.order.model.version, gpus)]
    floor = 0.0
    if runs := alike or similar:
        speed = median(run.flops_per_second / max(run.gpus, 1) for run in runs) * max(gpus, 1)
        basis = f"{len(runs)} {'like' if alike else 'other'} run{'s' * (len(runs) > 1)}"
    elif speed := _assumed_speed(offer, gpus):
        floor, basis = work.steps * _SHORTEST_STEP_SECONDS, "rule of thumb"
    else:
        return None, "no earlier run"
    computing = max(work.training_flops / speed, floor) + work.scoring_flops / speed
    return offer.start_seconds + _LOADING_SECONDS * (2 if work.steps else 1) + computing, basis


def _assumed_speed(offer: Offer, gpus: int) -> float:
    if not gpus:
        return offer.nodes * (offer.vcpus or 0) * _FLOPS_PER_VCPU
    peak = next((peak for name, peak in _PEAKS.items() if is_gpu(name, offer.gpu or "")), 0)
    return gpus * peak * 1e12 * _SHARE_OF_PEAK
