"""This package's side of the engine's benchmark: real engine jobs, on a store in a folder."""

import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.material import is_chat, trains
from prefect_finetune import keys
from prefect_finetune.data.pinning import Access
from prefect_finetune.data.writing import write_dataset
from prefect_finetune.engine.session import Session
from prefect_finetune.kinds import kind_of
from prefect_finetune.launch.hardware import ram_mib
from prefect_finetune.sources import pin_data, pin_unlabelled
from prefect_finetune.spec.compute import Checkpointing
from prefect_finetune.spec.jobs import Event, Hardware, Job, Note, PredictJob, Progress, TrainJob
from prefect_finetune.spec.parameters import Predicting, Recipe, Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import files_in

NEW_TOKENS = 96


@dataclass(frozen=True)
class Setting:
    work: str
    folder: Path
    device: str
    precision: str
    batch_size: int

    @property
    def max_length(self) -> int:
        return 512 if is_chat(self.work) else 128

    @property
    def rows(self) -> list[dict[str, Any]]:
        return list(json.loads((self.folder / "rows.json").read_text()))


def common_fields(setting: Setting, splits: dict[str, list[dict[str, Any]]], **reading: str) -> dict[str, Any]:
    store, folder = open_store(tempfile.mkdtemp(dir=setting.folder)), Path(tempfile.mkdtemp(dir=setting.folder))
    for name in ("in", "scratch", "out"):
        (folder / name).mkdir()
    for split, rows in splits.items():
        (folder / "in" / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    columns = {} if is_chat(setting.work) else {"text_columns": ["sentence1", "sentence2"]}
    source = DataSource.parse({"data": str(folder / "in"), **columns, **reading})
    if "train" in splits:
        data = pin_data(source, Access(), store)
    else:
        data = pin_unlabelled(source, Access(), store, kind_of("instruct" if is_chat(setting.work) else "text"))
    rows, hold_out = data.read(folder / "scratch")
    info, _ = write_dataset(rows, hold_out, kind_of(rows.schema.task), Sampling(), folder / "out")
    artifact = store.publish("dataset", files_in(folder / "out"), {"info": info.model_dump()})
    return {
        "store": store.uri,
        "key": keys.download_key(folder.name, "", Sampling()),
        "dataset": DatasetRef(id=artifact.id, uri=artifact.uri, info=info),
        "model": ModelSource(origin="folder", name="model", version="0", folder=str(setting.folder / "model")),
        "hardware": Hardware.model_validate({"device": setting.device, "ram_mib": ram_mib()}),
    }


def run_job(job: Job, module: str, listen: Callable[[Event], None] = lambda _: None) -> None:
    def hear(event: Event) -> None:
        if isinstance(event, Note) and "padded batches" in event.message:
            raise RuntimeError(event.message)
        listen(event)

    with tempfile.TemporaryDirectory() as folder:
        import_module(f"prefect_finetune.engine.{module}").run(job, Session(Path(folder), hear))


def _save_tokens(setting: Setting, store: str) -> None:
    """Leave the tokens for the peers to train on."""
    from prefect_finetune.engine.tokens import Tokens

    tokens = Tokens(next(Path(store).glob("encodings/*/*-lengths")).parent, "train" if trains(setting.work) else "test")
    names = ["input_ids", "answers" if is_chat(setting.work) else "token_type_ids"]
    encoded = [{name: tokens.row(row, name).tolist() for name in names} for row in range(len(tokens))]
    (setting.folder / "tokens.json").write_text(json.dumps(encoded))


def train(setting: Setting) -> float:
    """Return the seconds from the job's start to its last step, with an empty store."""
    values = {"epochs": 1, "batch_size": setting.batch_size, "precision": setting.precision}
    recipe = Recipe.parse(values | {"max_length": setting.max_length, "lora_rank": 16 * is_chat(setting.work)})
    common = common_fields(setting, {"train": setting.rows, "validation": setting.rows[:1]})
    job = TrainJob(recipe=recipe, checkpointing=Checkpointing(checkpoint_seconds=1e9), **common)
    times = [time.perf_counter()]

    def listen(event: Event) -> None:
        if isinstance(event, Progress) and event.unit == "step":
            times.append(time.perf_counter())

    run_job(job, "train", listen)
    _save_tokens(setting, job.store)
    return times[-1] - times[0]


def predict(setting: Setting) -> float:
    """Return the seconds of the whole job: tokenising, loading the model, running it and storing the outputs."""
    options = Predicting.parse({"precision": setting.precision, "max_new_tokens": NEW_TOKENS})
    rows = [{name: row[name] for name in row if name not in ("label", "completion")} for row in setting.rows]
    job, began = PredictJob(predicting=options, **common_fields(setting, {"test": rows})), time.perf_counter()
    run_job(job, "predict")
    seconds = time.perf_counter() - began
    if not is_chat(setting.work):
        _save_tokens(setting, job.store)
    return seconds
