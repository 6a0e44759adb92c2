"""A step of learning from rewards, beside TRL's GRPOTrainer. Each side has a process of its own.

python -m benchmarks.rewards DATA [intents] [sums]
"""

import os
import resource
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pandas as pd
from huggingface_hub import snapshot_download

from benchmarks.language import INSTRUCT, intents
from prefect_finetune.launch.engine import with_huge_pages
from prefect_finetune.launch.hardware import cpu_has_bf16

PROMPTS = 4
SAMPLES = 8
STEPS = 3
"""They are timed after one more."""
NEW_TOKENS = {"intents": 8, "sums": 48}
PEERS = {
    "TRL, 32 rows at once": {"rows_at_once": 32},
    "TRL, 8 rows at once": {"rows_at_once": 8},
    "TRL, 8 rows at once, continuous batching": {"rows_at_once": 8, "use_transformers_continuous_batching": True},
}


def arbitrary(inputs: list[str], references: list[str], outputs: list[str]) -> list[float]:
    """Any two answers differ in it, so our side can skip none."""
    return [zlib.crc32(each.encode()) / 2**32 for each in outputs]


def ours(prompts: list[str], new_tokens: int, folder: Path) -> list[float]:
    from benchmarks.ours import Setting, common_fields, run_job
    from prefect_finetune.spec.extras import Extras, Rewards
    from prefect_finetune.spec.jobs import Progress, TrainJob
    from prefect_finetune.spec.parameters import Recipe

    ends = []
    rows = {"train": [{"prompt": each} for each in prompts], "validation": [{"prompt": "Hello"}]}
    fields = common_fields(Setting("lora", folder, "cpu", "auto", PROMPTS), rows, kind="grpo")
    recipe = Recipe(epochs=1, batch_size=PROMPTS, lora_rank=16, lr=1e-5, samples=SAMPLES, max_new_tokens=new_tokens)
    extras = Extras(rewards=Rewards(names=["benchmarks.rewards:arbitrary"], version="0"))
    job = TrainJob(recipe=recipe, extras=extras, **fields)
    run_job(job, "train", lambda event: ends.append(time.perf_counter()) if isinstance(event, Progress) else None)
    return ends


def peer(prompts: list[str], new_tokens: int, folder: Path, rows_at_once: int, **options: bool) -> list[float]:
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    def reward(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
        return arbitrary([], [], [each[0]["content"] for each in completions])

    settings = trl.GRPOConfig(
        str(folder / "trl"),
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=PROMPTS * SAMPLES // rows_at_once,
        num_generations=SAMPLES,
        max_completion_length=new_tokens,
        max_steps=STEPS + 1,
        learning_rate=1e-5,
        beta=0,
        scale_rewards="none",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=cpu_has_bf16(),
        model_init_kwargs={"dtype": torch.bfloat16 if cpu_has_bf16() else torch.float32},
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": each}]} for each in prompts])
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trl.GRPOTrainer(str(folder / "model"), reward, settings, rows, callbacks=[Clock()], peft_config=adapter).train()
    return ends


def measured(name: str, *arguments: object) -> tuple[float, int]:
    """Return the seconds of a step, and the peak in MiB."""
    from prefect_finetune.engine.strategy.ranks import keep_freed_memory

    keep_freed_memory()
    ends = peer(*arguments, **PEERS[name]) if name in PEERS else ours(*arguments)
    return (ends[STEPS] - ends[0]) / STEPS, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main(data: Path, works: list[str], folder: Path) -> None:
    os.environ.update(with_huge_pages(os.environ))
    (folder / "model").symlink_to(snapshot_download(INSTRUCT, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    prompts = {
        "intents": intents(data, "snips_train_2100").prompt,
        "sums": pd.read_json(data / "reasoning/gsm8k_train_500.jsonl", lines=True).question,
    }
    for work in works:
        for name in ("ours", *PEERS):
            rows = list(prompts[work][: PROMPTS * (STEPS + 1)])
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                outcome = process.submit(measured, name, rows, NEW_TOKENS[work], folder)
                found = (
                    repr(outcome.exception())
                    if outcome.exception()
                    else "{:.2f} s a step, {:,} MiB".format(*outcome.result())
                )
            print(f"{work}, {name}: {found}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2:] or list(NEW_TOKENS), Path(scratch))
