"""Each further kind of training on real data, beside its usual tool: the same model, rows, recipe and precision.

    python -m benchmarks.kinds --data FOLDER [tokens] [seq2seq] [embeddings] [tools]

Each side trains in a process of its own. Only the steps are timed, and one scorer scores both models.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from prefect_finetune import keys
from prefect_finetune.data.models import on_this_machine, pin_model, stored_model
from prefect_finetune.data.pinning import Access
from prefect_finetune.data.writing import write_dataset
from prefect_finetune.kinds import kind_of
from prefect_finetune.launch.engine import run_engine, with_huge_pages
from prefect_finetune.lineage.details import intervals_of
from prefect_finetune.scores.resampling import difference
from prefect_finetune.sources import pin_data
from prefect_finetune.spec.jobs import EvaluateJob, TrainJob
from prefect_finetune.spec.parameters import ModelChoice, Recipe, Sampling, Scoring
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import files_in

JOBS: dict[str, dict[str, Any]] = {
    "tokens": {
        "files": ("tokens/wnut17_train.conll", "tokens/wnut17_dev.conll"),
        "model": "distilbert/distilbert-base-uncased",
        "recipe": {"epochs": 1, "lr": 1e-4, "batch_size": 16, "max_length": 256},
    },
    "seq2seq": {
        "files": ("seq2seq/e2e_train_2000.csv", "seq2seq/e2e_dev_500.csv"),
        "model": "google/flan-t5-small",
        "recipe": {"epochs": 1, "lr": 3e-4, "batch_size": 16, "max_length": 256},
    },
    "embeddings": {
        "files": ("retrieval/conala_train.json", "retrieval/conala_test.json"),
        "model": "sentence-transformers/all-MiniLM-L6-v2",
        "recipe": {"epochs": 1, "lr": 1e-4, "batch_size": 64, "max_length": 256},
    },
    "tools": {
        "files": ("tools/stock_openai_train.jsonl", "tools/stock_openai_dev.jsonl"),
        "model": "HuggingFaceTB/SmolLM2-135M",
        "metric": "exact_arguments",
        "recipe": {"epochs": 3, "lr": 1e-3, "batch_size": 4, "max_length": 1024, "lora_rank": 16},
    },
}


def compare(name: str, data: Path, precision: str, folder: Path) -> None:
    job, store = JOBS[name], open_store(str(folder / "store"))
    for part in ("scratch", "rows"):
        (folder / part).mkdir()
    train, validation = (str(data / file) for file in job["files"])
    rows = pin_data(DataSource(data=train, validation_data=validation), Access()).read(folder / "scratch")
    info, _ = write_dataset(*rows, kind_of(rows[0].schema.task), Sampling(), folder / "rows")
    stored = store.publish("dataset", files_in(folder / "rows"), {"info": info.model_dump()})
    common: dict[str, Any] = {"store": store.uri, "dataset": DatasetRef(id=stored.id, uri=stored.uri, info=info)}

    def pinned(model: str) -> Any:
        return on_this_machine(pin_model(ModelChoice(model=model), store, folder, None), None)

    def run(made: TrainJob | EvaluateJob) -> Any:
        return store.load(str(run_engine(made, lambda _: None)["path"]))

    base, recipe = pinned(job["model"]), Recipe.parse(job["recipe"] | {"precision": precision})
    ours = run(TrainJob(key=keys.finetune_key(stored.id, base, recipe), model=base, recipe=recipe, **common))
    command = [
        sys.executable,
        "-m",
        __spec__.name,
        "--peer",
        name,
        str(folder),
        base.folder,
        ours.uri,
        recipe.model_dump_json(),
    ]
    subprocess.run(command, env=with_huge_pages(os.environ), check=True, stdout=sys.stderr)
    peer = json.loads((folder / "peer.json").read_text())

    sides = {
        "ours": (stored_model(ours, False), ours.details["training"]["seconds"]),
        peer["tool"]: (pinned(str(folder / "peer")), peer["seconds"]),
    }
    kind, scoring, scored = kind_of(info.task), Scoring(max_length=recipe.max_length), []
    print(f"\n{name}: {job['model']}, {precision}, {job['recipe']}")
    for side, (model, seconds) in sides.items():
        key = keys.evaluate_key(stored.id, model, scoring)
        scored.append(run(EvaluateJob(key=key, model=model, scoring=scoring, **common)))
        print(f"{side}: {seconds:.1f} s")
        details = scored[-1].details
        for metric, ends in intervals_of(store, scored[-1])["validation"].items():
            score, before = (details[part].get("validation", {}).get(metric) for part in ("metrics", "baseline"))
            words = kind.tfidf(store, scored[-1], "validation", metric)
            print(f"  {metric} {score} {ends}; {kind.baseline_title} {before}; BM25 {words and words.score(metric)}")
    metric = job.get("metric", info.metrics[0])
    print(difference(metric, *(kind.outcomes(store, each, "validation", metric) for each in scored)), flush=True)


def train_peer(name: str, folder: str, base: str, ours: str, recipe: str) -> None:
    train = getattr(import_module("benchmarks.kind_peers"), name)
    tool, seconds = train(Path(folder), base, ours, Recipe.model_validate_json(recipe))
    Path(folder, "peer.json").write_text(json.dumps({"tool": tool, "seconds": seconds}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--data", type=Path, help="as FINETUNE_TEST_DATA")
    parser.add_argument("--precision", default="fp32", help="bf16 is slow on a CPU without it")
    parser.add_argument("--peer", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        train_peer(*options.peer)
    for each in () if options.peer else options.jobs:
        with tempfile.TemporaryDirectory() as scratch:
            compare(each, options.data, options.precision, Path(scratch))
