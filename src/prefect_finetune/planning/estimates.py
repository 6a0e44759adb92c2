"""How long a job will take on a machine: from earlier runs where there are any, else from a rule of thumb."""

from statistics import median

from prefect_finetune.formatting import counted
from prefect_finetune.kinds import kind_of
from prefect_finetune.run import ModelRun
from prefect_finetune.spec.jobs import DataJob, PredictJob, TrainJob
from prefect_finetune.spec.plans import Offer, is_gpu
from prefect_finetune.spec.references import ModelRef, Record
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Store

_TIMINGS = "timings.json"
_TIMINGS_KEPT = 200
_COMPARABLE_SIZE = 10
"""A far smaller model, such as the demo's, leaves the hardware mostly idle, and so says nothing about its speed."""

# NVIDIA's published peaks for dense 16-bit arithmetic, in TFLOP/s, and the share of them that is assumed.
_PEAKS = {"T4": 65, "A10G": 70, "L4": 121, "A100": 312, "L40S": 362, "H100": 989, "H200": 989, "B200": 2250}
_PEAKS |= {"A10": 125, "A40": 150, "L40": 181, "A6000": 155, "RTX 3090": 71, "RTX 4090": 165}
_SHARE_OF_PEAK = 0.15
_FLOPS_PER_VCPU = 5e10
_SHORTEST_STEP_SECONDS = 0.03
_STARTING_SECONDS = 20
"""Of one job: its imports, and building its network."""
_WRITING_COST = 10
"""Of a token that is written, to one that is read: writing waits on memory."""


def _flops_per_row(workload: Workload, passes: int = 1) -> float:
    """A way back counts as two passes."""
    reading = (passes * workload.active_parameters + workload.teacher_parameters) * workload.tokens_per_row
    return 2 * (reading + workload.active_parameters * workload.written_per_row * _WRITING_COST)


def _training_flops(job: DataJob, workload: Workload, steps: int) -> float:
    if not isinstance(job, TrainJob):
        return 0
    return _flops_per_row(workload, 3) * steps * min(job.recipe.batch_size, workload.rows(job.dataset.info, "train"))


def _inference_flops(run: ModelRun, workload: Workload, steps: int) -> float:
    """Return the arithmetic of scoring or predicting, with what is scored during the steps that are left."""
    job = run.job
    info = job.dataset.info
    kind = kind_of(info.task)
    rows = float(sum(workload.rows(info, name) for name in info.held_out))
    rows += run.guard.info.rows if run.guard else 0
    if isinstance(job, PredictJob):
        rows *= job.predicting.samples
    if isinstance(job, TrainJob):
        epochs = steps / job.recipe.steps_per_epoch(workload.rows(info, "train"))
        rows += epochs * sum(workload.rows(info, name) for name in info.validation)
    models = 2 if kind.scored_beside_base and not isinstance(job, PredictJob) else 1
    writing = kind.generated_tokens(run.inference, info) * 2 * workload.active_parameters * _WRITING_COST
    return models * (rows * _flops_per_row(workload) + writing)


class Timing(Record):
    target: str
    instance: str
    device_name: str
    gpus: int
    model: str
    flops_per_second: float
    active_parameters: int = 0


def read_timings(store: Store) -> list[Timing]:
    return [Timing.model_validate(entry) for entry in (store.read_record(_TIMINGS) or {}).get("runs", [])]


def record_timing(store: Store, job: DataJob, target: str, offer: Offer, model: ModelRef, workload: Workload) -> None:
    training = model.training
    if model.cached or training.emulated or not training.seconds:
        return
    timing = Timing(
        target=target,
        instance=offer.instance,
        device_name=training.device_name,
        gpus=training.world_size if training.device == "cuda" else 0,
        model=job.model.version,
        flops_per_second=_training_flops(job, workload, training.steps) / training.seconds,
        active_parameters=workload.active_parameters,
    )
    timings = [*read_timings(store), timing][-_TIMINGS_KEPT:]
    store.write_record(_TIMINGS, {"runs": [entry.model_dump() for entry in timings]})


def estimate(
    run: ModelRun, workload: Workload, steps: int, target: str, offer: Offer, timings: list[Timing]
) -> tuple[float | None, str]:
    """Seconds on the machine, and what that figure rests on."""
    gpus = (run.execution.compute.gpus or 0) * offer.nodes

    def same_hardware(timing: Timing) -> bool:
        same_gpu = bool(gpus and offer.gpu and is_gpu(offer.gpu, timing.device_name))
        return bool(timing.gpus) == bool(gpus) and (
            same_gpu or (timing.target, timing.instance) == (target, offer.instance)
        )

    def comparable(timing: Timing) -> bool:
        small, large = sorted((timing.active_parameters, workload.active_parameters))
        return timing.model == run.job.model.version or large <= _COMPARABLE_SIZE * small

    similar = [timing for timing in timings if same_hardware(timing) and comparable(timing)]
    alike = [timing for timing in similar if (timing.model, timing.gpus) == (run.job.model.version, gpus)]
    floor = 0.0
    if measured := alike or similar:
        speed = median(each.flops_per_second / max(each.gpus, 1) for each in measured) * max(gpus, 1)
        basis = counted(len(measured), "like run" if alike else "other run")
    elif speed := assumed_speed(offer, gpus):
        floor = steps * _SHORTEST_STEP_SECONDS
        basis = "rule of thumb"
    else:
        return None, "no earlier run"
    training = _training_flops(run.job, workload, steps)
    computing = max(training / speed, floor) + _inference_flops(run, workload, steps) / speed
    return offer.start_seconds + _STARTING_SECONDS * (2 if steps else 1) + computing, basis


def assumed_speed(offer: Offer, gpus: int) -> float:
    if not gpus:
        return offer.nodes * (offer.vcpus or 0) * _FLOPS_PER_VCPU
    peak = next((peak for name, peak in _PEAKS.items() if is_gpu(name, offer.gpu or "")), 0)
    return gpus * peak * 1e12 * _SHARE_OF_PEAK
