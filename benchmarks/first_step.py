"""From the start of a node's engine to the start of its first step, for a billion parameters on S3 (SeaweedFS).

python -m benchmarks.first_step

Beside it, the AWS command line downloads the same files and does nothing with them.
"""

import tests.support.environment  # noqa: F401  # isort: skip

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from benchmarks.checkpoints import BILLION
from benchmarks.store import measure
from prefect_finetune.launch.engine import run_engine
from prefect_finetune.spec.jobs import Event, Note, TrainJob
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import files_in
from tests.support.bench import Bench
from tests.support.language import FACT_ROWS, make_language_model
from tests.support.servers import s3_server

_ROUNDS = 3


def seconds_to_first_step(job: TrainJob) -> float:
    began = time.perf_counter()
    reached = []

    def listen(event: Event) -> None:
        if isinstance(event, Note) and event.message.startswith("Training for"):
            reached.append(time.perf_counter())
            raise InterruptedError

    with suppress(InterruptedError):
        run_engine(job, listen, {"OMP_NUM_THREADS": str(os.cpu_count())})
    return reached[0] - began


def main(folder: Path) -> None:
    model = make_language_model(folder / "model", **BILLION)
    AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(folder / "narrow")
    (folder / "narrow/model.safetensors").replace(model / "model.safetensors")
    bench = Bench(folder)
    bench.store = open_store("s3://tests/store")
    job = bench.train_job(bench.conversations(FACT_ROWS), model, lora_rank=16, max_steps=1, precision="auto")
    staged = bench.store.publish("base", files_in(model), {})
    job = job.model_copy(update={"model": job.model.model_copy(update={"artifact": staged.path, "folder": None})})
    ours = []
    theirs = []
    for _ in range(_ROUNDS):
        os.sync()
        ours.append(seconds_to_first_step(job))
        os.sync()
        theirs.append(measure("aws", "s3", "cp", "--quiet", "--recursive", staged.uri, folder / "copy")[0])
        shutil.rmtree(folder / "copy")
    print(f"To the first step: {median(ours):.1f} s, {median(ours) / median(theirs):.2f}x", ours)
    print(f"The download alone: {median(theirs):.1f} s", theirs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as data, s3_server(Path(data)) as url:
        os.environ["AWS_ENDPOINT_URL_S3"] = url
        main(Path(scratch))
