"""Checkpoints of models that are built from their configurations.

    python -m benchmarks.checkpoints [parts] [billion]

`parts` shows what each of four ranks writes and holds. `billion` stops a model of a billion parameters, resumes it on
another number of ranks and loads the result; it needs 22 GiB of RAM and 35 GB of disk.
"""

import tests.support.environment  # noqa: F401  # isort: skip

import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from prefect_finetune.errors import Interrupted
from prefect_finetune.spec.jobs import Event, Progress, TrainJob
from tests.support.bench import Bench, history
from tests.support.language import FACT_ROWS, make_language_model

_SMALL = {"hidden_size": 768, "num_hidden_layers": 8, "num_attention_heads": 12, "intermediate_size": 3072}
BILLION = {"hidden_size": 1536, "num_hidden_layers": 41, "num_attention_heads": 24, "intermediate_size": 4096}
BILLION |= {"num_key_value_heads": 4, "vocab_size": 8000, "initializer_range": 0.02}


def stop_early(bench: Bench, job: TrainJob) -> list[int]:
    """Stop a job after its first step, and return the bytes that each rank wrote."""

    def stop(event: Event) -> None:
        bench.events.append(event)
        if isinstance(event, Progress) and event.unit == "step":
            raise Interrupted("Stop.")

    with suppress(Interrupted):
        bench.run(job, stop)
    newest = max(Path(bench.store.uri).glob("checkpoints/*/*"))
    return [sum(file.stat().st_size for file in newest.glob(f"rank-{n}-*")) for n in range(job.hardware.world_size)]


def parts(folder: Path) -> None:
    model, bench = make_language_model(folder / "small", **_SMALL), Bench(folder)
    dataset = bench.conversations(FACT_ROWS * 8, FACT_ROWS[:1])
    print(f"{'strategy':<10}{'size MiB':>15}{'largest part':>14}{'peak MiB':>10}{'with checkpoints':>18}{'added':>7}")
    for strategy in ("ddp", "fsdp", "zero2", "zero3"):
        options = {"ranks": 4, "strategy": strategy, "max_steps": 5, "batch_size": 4}
        plain = bench.train(dataset, model, **options).details["training"]["peak_memory_mib"]
        written = stop_early(bench, job := bench.train_job(dataset, model, checkpoint_steps=1, **options))
        peak, total = bench.result(job)["training"]["peak_memory_mib"], sum(written) / 2**20
        shares = f"{max(written) / sum(written):>14.1%}{plain:>10,}{peak:>18,}{(peak - plain) / total:>7.0%}"
        print(f"{strategy:<10}{total:>15,.0f}{shares}", flush=True)


def billion(folder: Path) -> None:
    from transformers import AutoModelForCausalLM

    model, bench = make_language_model(folder / "billion", **BILLION), Bench(folder)
    dataset = bench.conversations(FACT_ROWS * 8, FACT_ROWS[:1])
    options = {"strategy": "fsdp", "max_steps": 5, "batch_size": 6, "lr": 1e-4}
    written = stop_early(bench, bench.train_job(dataset, model, ranks=3, **options))
    print(f"Three ranks wrote {', '.join(f'{size / 1e9:.2f}' for size in written)} GB.", flush=True)
    stored = bench.train(dataset, model, ranks=2, **options)
    print(*re.findall(r"(?:Saved a|Resuming from the) checkpoint.*", bench.notes), sep="\n")
    print("Losses:", *(f"{step['loss']:.2f}" for step in history(stored)["steps"]))
    print(f"Plain transformers loads {AutoModelForCausalLM.from_pretrained(stored.uri).num_parameters():,} parameters.")


if __name__ == "__main__":
    for benchmark in (parts, billion):
        if benchmark.__name__ in (sys.argv[1:] or ["parts"]):
            with tempfile.TemporaryDirectory() as scratch:
                benchmark(Path(scratch))
