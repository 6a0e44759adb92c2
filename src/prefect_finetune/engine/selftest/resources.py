"""The checks of memory and speed, on a model that is large enough for them to mean something."""

import time
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import gather_object

from prefect_finetune.engine import check
from prefect_finetune.engine.loop import Loop
from prefect_finetune.engine.selftest import stock
from prefect_finetune.engine.selftest.families import Family
from prefect_finetune.engine.selftest.harness import Failed, Harness
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import ranks
from prefect_finetune.formatting import describe_mib
from prefect_finetune.keys import check_path
from prefect_finetune.planning.layout import choose_precision
from prefect_finetune.spec.jobs import CheckJob, Event, Progress, TrainJob
from prefect_finetune.spec.results import Checked

_ESTIMATE_RANGE = (0.9, 1.5)
"""Of the estimate to the peak. Plans leave a tenth free, and too high an estimate only costs speed."""
_SLOWEST = 0.5
"""Of our speed to Trainer's. So short a run is noisy, and only a fault would come below this."""
_WARM_UP_STEPS = 2


def _job(harness: Harness, steps: int, precision: str = "auto") -> TrainJob:
    count = harness.hardware.world_size
    hidden, layers, rows = (1024, 4 if harness.quick else 8, 16) if harness.machine.on_gpus else (256, 2, 4)
    if (harness.machine.gpu_mib or 0) > 70_000:  # Trainer takes a whole batch at once, and a T4 must hold that
        rows *= 4
    sizes: dict[str, Any] = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "vocab_size": 16 * hidden}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": hidden // 64, "initializer_range": 0.02}
    precision = choose_precision(precision, harness.hardware.device, harness.machine.bf16)
    recipe = {"max_steps": steps, "batch_size": rows * count, "precision": precision, "lr": 1e-5}
    return harness.job(Family("llama", sizes), steps * rows * count, longest=hidden * 3 // 8, tokens=8192, **recipe)


def memory(harness: Harness) -> str:
    # In bf16 a CPU's memory grows with every new size, and these steps are too few for that.
    job = _job(harness, steps=4, precision="auto" if harness.machine.on_gpus else "fp32")
    folder = harness.session().folder
    if harness.is_first:  # as a coordinator would
        asked = CheckJob(store=job.store, job=job)
        checked = Checked.model_validate(check.run(asked, Session(folder, lambda _: None)))
        harness.store.write_record(check_path(job.dataset.id, job.model, job.recipe), checked.model_dump())
    harness.ranks.wait_for_everyone()
    if harness.machine.on_gpus:
        torch.cuda.reset_peak_memory_stats()
    run = harness.start(job)
    run.take_steps()
    estimate = run.loop.strategy.layout.memory
    peak = ranks.peak_memory_mib(run.loop.accelerator)
    assert estimate
    # torch does not count CUDA's own memory.
    estimated = estimate.total_mib - (estimate.parts["runtime"] if harness.machine.on_gpus else 0)
    seen = f"estimated {describe_mib(estimated)}, measured {describe_mib(peak)}"
    if harness.is_first and checked.untraced_because:
        raise Failed(f"a step could not be traced: {checked.untraced_because}")
    if not _ESTIMATE_RANGE[0] <= estimated / peak <= _ESTIMATE_RANGE[1]:
        raise Failed(seen)
    return seen


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if state.global_step in (_WARM_UP_STEPS, state.max_steps):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def _trainers_seconds(loop: Loop) -> float:
    """Time Trainer on the same rows, sorted by length after the warm-up, which is its best case."""
    recipe = loop.job.recipe
    steps = map(loop.schedule.batch, range(loop.schedule.steps))
    warm_up, timed = np.split(np.concatenate(list(steps)), [_WARM_UP_STEPS * recipe.batch_size])
    order = [*warm_up, *sorted(timed, key=lambda row: -loop.train.lengths[row])]
    rows = [{name: each[0].tolist() for name, each in stock.inputs_of(loop, row).items()} for row in order]
    arguments = transformers.TrainingArguments(
        str(loop.session.folder / "trainer"),
        max_steps=loop.schedule.steps,
        per_device_train_batch_size=recipe.batch_size // loop.job.hardware.world_size,
        train_sampling_strategy="sequential",
        learning_rate=recipe.lr,
        optim="adamw_torch_fused",
        bf16=recipe.precision == "bf16",
        fp16=recipe.precision == "fp16",
        use_cpu=loop.strategy.device.type == "cpu",
        ddp_find_unused_parameters=False,
        logging_nan_inf_filter=False,  # which would wait for the GPU in every step
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    if loop.job.hardware.world_size == 1:
        arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would take every GPU that it sees
    network = stock.load(transformers.AutoModelForCausalLM, str(loop.job.model.folder), loop)
    network.config.use_cache = False
    pad = transformers.DataCollatorForSeq2Seq(loop.model.tokenizer)
    clock = _Clock()
    transformers.Trainer(network, arguments, pad, rows, callbacks=[clock]).train()
    return clock.times[-1] - clock.times[0]


def speed(harness: Harness) -> str:
    times = []

    def listen(event: Event) -> None:
        if isinstance(event, Progress):
            times.append(time.perf_counter())

    job = _job(harness, steps=_WARM_UP_STEPS + (20 if harness.machine.on_gpus else 6))
    run = harness.start(job, listen)
    run.take_steps()
    theirs = _trainers_seconds(run.loop)
    ours, theirs = gather_object([(times[-1] - times[_WARM_UP_STEPS - 1] if times else 0, theirs)])[0]
    steps = range(_WARM_UP_STEPS, run.loop.schedule.steps)
    tokens = sum(int(run.loop.train.lengths[run.loop.schedule.batch(step)].sum()) for step in steps)
    seen = f"{tokens / ours:,.0f} tokens/s in {job.recipe.precision}, {theirs / ours:.2f} times Trainer's speed"
    if theirs / ours < _SLOWEST:
        raise Failed(seen)
    return seen
