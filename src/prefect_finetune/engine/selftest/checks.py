"""The checks. Each returns what it saw or a job for the launcher, or raises `Failed` or `Skipped`."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from prefect_finetune.engine.sampling import Prompt
from prefect_finetune.engine.selftest import resources, stock
from prefect_finetune.engine.selftest.families import FAMILIES
from prefect_finetune.engine.selftest.harness import Failed, Harness, Skipped, TrainingRun, require_package
from prefect_finetune.engine.selftest.kernels import kernels
from prefect_finetune.engine.strategy import ranks
from prefect_finetune.errors import InputError, Interrupted
from prefect_finetune.formatting import counted
from prefect_finetune.kinds.chat.engine.generation import answer
from prefect_finetune.kinds.chat.engine.objective import ChatObjective
from prefect_finetune.planning.layout import choose_precision
from prefect_finetune.spec.jobs import STOP_FILE, Event, Progress, TrainJob
from prefect_finetune.spec.parameters import Generation

Check = Callable[[Harness], str | TrainJob]

_TOLERANCES = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.03}
"""Of an error's norm to that of what it is an error in."""
_CLASSIFIER, _WRITER = "bert", "mistral"
"""Mistral is Llama with a sliding window, so it takes more of the attention's branches."""


def _error(found: Iterable[torch.Tensor], expected: Iterable[torch.Tensor]) -> float:
    one, other = (torch.cat([each.detach().flatten().cpu() for each in side]) for side in (found, expected))
    return float((one - other).norm() / other.norm())


def _judge(errors: dict[str, float], tolerance: float, reference: str) -> str:
    seen = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    if not all(error <= tolerance for error in errors.values()):
        raise Failed(f"differs from {reference} by more than {tolerance:g}: {seen}")
    return f"differs from {reference} by: {seen}"


def _weights(run: TrainingRun) -> dict[str, torch.Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in run.loop.strategy.weights()}


def _errors_of_training(harness: Harness, name: str, **values: Any) -> dict[str, float]:
    """Train as the product does and as stock transformers does. The first rank gets how far they differ."""
    family = FAMILIES[name]
    # Clipping would hide a gradient of the wrong size.
    job = harness.job(family, max_grad_norm=0, **values)
    run = harness.start(job)
    loop = run.loop
    initial = _weights(run)
    stored = run.finish()
    means = {name: value.cpu() for name, value in loop.strategy.mean_gradients()}
    if loop.model.padded == family.fast:
        raise Failed(f"{name} {'was refused' if family.fast else 'took'} the fast path")
    if not stored:
        return {}

    network = stock.load(family.auto_class, str(job.model.folder), loop)
    folder = loop.session.folder / "stored"
    harness.store.fetch(stored, folder)
    if job.recipe.lora_rank:
        from peft import LoraConfig, PeftModel, get_peft_model

        get_peft_model(network, replace(LoraConfig.from_pretrained(folder), inference_mode=False))
        network.load_state_dict({name: value for name, value in initial.items() if "lora_" in name}, strict=False)
        reloaded = PeftModel.from_pretrained(stock.load(family.auto_class, str(job.model.folder), loop), folder)
    else:
        reloaded = stock.load(family.auto_class, folder, loop)
    losses, expected = stock.train(network.eval(), loop)
    if not expected:
        raise Failed(f"{name} skipped every step")
    row = stock.inputs_of(loop, 0)
    found = [step.loss or torch.nan for step in loop.state.position.steps]
    return {
        "loss": _error([torch.tensor(found)], [torch.tensor(losses)]),
        "gradients": _error((means.get(name, 0 * value) for name, value in expected.items()), expected.values()),
        "stored model": _error([reloaded(**row).logits], [network(**row).logits]),
    }


def _require_machine(harness: Harness, values: dict[str, Any]) -> None:
    try:
        choose_precision(values["precision"], harness.hardware.device, harness.machine.bf16)
    except InputError as error:
        raise Skipped(str(error).removeprefix("precision: ").partition(". ")[0]) from None
    strategy = values.get("strategy", "auto")
    if strategy in ("ddp", "fsdp") and harness.hardware.world_size == 1:
        raise Skipped(f"{strategy} needs two {'GPUs' if harness.machine.on_gpus else 'processes'}")
    needs = {"peft": "lora_rank" in values, "bitsandbytes": "quantize" in values, "deepspeed": "zero" in strategy}
    for package in filter(needs.get, needs):
        require_package(package)


def whole_job(harness: Harness, name: str, **values: Any) -> TrainJob:
    """A job for the launcher to start as it starts any, since only then do its ranks really end."""
    _require_machine(harness, values | {"precision": "fp32"})
    return harness.whole_job(FAMILIES[name], scored=name == _CLASSIFIER, **values)


def training(harness: Harness, families: Iterable[str] = (_WRITER,), **values: Any) -> str:
    """`precision` may be "16", for whichever of bf16 and fp16 the machine would take."""
    precision = values.get("precision", "fp32")
    if precision == "16":
        precision = "fp16" if harness.machine.on_gpus and not harness.machine.bf16 else "bf16"
    values = values | {"precision": precision}
    _require_machine(harness, values)
    found = [_errors_of_training(harness, name, **values) for name in families]
    worst = {part: float(torch.tensor([each[part] for each in found]).max()) for part in found[0]}
    return _judge(worst, _TOLERANCES[precision], "stock transformers")


def devices(harness: Harness) -> str:
    device = harness.ranks.device
    found = f"{harness.hardware.world_size} x {ranks.device_name(device)}"
    cuda = f" for CUDA {torch.version.cuda}" if torch.version.cuda else ""
    square = torch.full((64, 64), 2.0, device=device)
    if (square @ square).mean().item() != 256:
        raise Failed(f"{found} multiplies wrongly")
    return f"{found}, torch {torch.__version__}{cuda}, transformers {transformers.__version__}"


def collectives(harness: Harness) -> str:
    count = harness.hardware.world_size
    distributed = torch.distributed
    if count == 1 and not harness.machine.on_gpus:
        raise Skipped("one CPU process exchanges nothing")
    if lone := not distributed.is_initialized():
        ranks.init_single_process_group("nccl")
    values = torch.ones(2**22, device=harness.ranks.device)
    distributed.all_reduce(values)
    values[0].item()  # the first exchange sets the connections up, and is not timed
    began = time.perf_counter()
    distributed.all_reduce(values)
    right = bool((values == count**2).all())
    seconds = time.perf_counter() - began
    backend = distributed.get_backend()
    if lone:
        distributed.destroy_process_group()
    if not right:
        raise Failed(f"{backend} gave a wrong sum")
    ranks_and_nodes = f"{counted(count, 'rank')} on {counted(harness.hardware.nodes, 'node')}"
    return f"{backend} summed 16 MiB over {ranks_and_nodes} in {seconds * 1000:.0f} ms"


def resume(harness: Harness) -> str:
    job = harness.job(FAMILIES[_WRITER], max_steps=8, dropout=0.1)
    unbroken = harness.start(job)
    unbroken.take_steps()

    def stop_early(event: Event) -> None:
        if isinstance(event, Progress) and event.done == 2:
            (stopped.loop.session.folder / STOP_FILE).touch()

    with suppress(Interrupted):
        stopped = harness.start(job, stop_early)
        stopped.finish()
    step = stopped.loop.state.done
    before = _weights(stopped)
    resumed = harness.start(job)
    stored = resumed.finish()
    if stored and not 0 < step == stored.as_model.training.resumed_from_step:
        raise Failed(f"the checkpoint of step {step} was not resumed")
    found, expected = ([each[name] - before[name] for name in before] for each in map(_weights, (resumed, unbroken)))
    return f"after a stop at step {step}, it " + _judge({"updates": _error(found, expected)}, 0.01, "an unbroken run")


@torch.no_grad()
def generation(harness: Harness, families: Iterable[str] = ("llama-3", _WRITER)) -> str:
    """Rounding may settle a near tie either way, so each token need only be about the stock model's likeliest."""
    errors = []
    written = 0
    for name in families:
        job = harness.job(FAMILIES[name])
        run = harness.start(job)
        loop = run.loop
        assert isinstance(run.loop.model, ChatObjective)
        loop.model.enable_packing(loop.strategy, [loop.train], loop.session)
        prompts = [Prompt(loop.train.row(row)[: 5 + 3 * row].tolist()) for row in range(6)]
        answers = answer(run.loop.model, loop.strategy, prompts, Generation(max_new_tokens=12))
        network = stock.load(FAMILIES[name].auto_class, str(job.model.folder), loop)
        for prompt, tokens in ((one.tokens, other.tokens) for one, other in zip(prompts, answers, strict=True)):
            ids = torch.tensor([prompt + tokens], device=loop.strategy.device)
            logits = network(input_ids=ids).logits[0, len(prompt) - 1 : -1]
            errors += (logits.max(1).values - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]).tolist()
            written += len(tokens)
    if wrong := sum(not error < _TOLERANCES["fp32"] for error in errors):
        raise Failed(f"{wrong} of {written} tokens are not those that the stock model would write")
    return f"all {written} tokens are those that the stock model would write"


def checks_for(quick: bool) -> dict[str, Check]:
    both = partial(training, families=(_CLASSIFIER, _WRITER))
    checks: dict[str, Check] = {
        "devices": devices,
        "collectives": collectives,
        "memory": resources.memory,  # early, since a process's peak cannot be reset
        **{precision: partial(both, precision=precision) for precision in _TOLERANCES},
        "lora": partial(both, lora_rank=4, gradient_checkpointing=True),
        "lora-16-bit": partial(training, lora_rank=4, precision="16"),
        "nf4": partial(training, lora_rank=4, quantize="nf4"),
        "resume": resume,
        "generation": generation,
        "speed": resources.speed,
        "kernels": kernels,
    }
    if not quick:
        for name in FAMILIES:
            checks[name] = partial(training, families=[name])
            checks[f"{name}-lora"] = partial(training, families=[name], lora_rank=4)
    for strategy in ("ddp", "fsdp", "zero2", "zero3"):
        way: dict[str, Any] = {"strategy": strategy, "offload": "none"}
        checks[strategy] = partial(training, **way)
        if not quick:
            checks[f"{strategy}-lora-16-bit"] = partial(training, **way, lora_rank=4, precision="16")
    checks["offload"] = partial(training, strategy="zero2", offload="optimizer")
    checks["fsdp-nf4"] = partial(training, strategy="fsdp", lora_rank=4, quantize="nf4", precision="16")
    checks["job"] = partial(whole_job, name=_CLASSIFIER)
    for strategy in ("fsdp", "zero3"):
        checks[f"{strategy}-job"] = partial(whole_job, name=_WRITER, strategy=strategy, offload="none")
    return checks
