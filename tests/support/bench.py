"""The engine and the store without Prefect."""

import json
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from prefect_finetune import keys
from prefect_finetune.data.locations import Access
from prefect_finetune.data.models import pin_model, stored_model
from prefect_finetune.data.sources import pin_data
from prefect_finetune.data.tables import write_dataset
from prefect_finetune.launch import run_engine
from prefect_finetune.spec.jobs import EvaluateJob, Hardware, Note, TrainJob
from prefect_finetune.spec.parameters import Checkpointing, ModelChoice, Recipe, Sampling, Scoring
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import files_in


def run_here(job, listen, *_, **__):
    """As `run_engine` for one CPU process, but in this one, which saves importing torch again."""
    from accelerate.state import AcceleratorState

    from prefect_finetune.engine import check, evaluation, train
    from prefect_finetune.engine.session import Session

    class Guest(Session):
        def defer_signals(self):
            """The signals are pytest's."""

    assert (job.hardware.device, job.hardware.world_size) == ("cpu", 1)
    AcceleratorState._reset_state(reset_partial_state=True)
    with tempfile.TemporaryDirectory() as folder:
        module = {"check": check, "train": train, "evaluate": evaluation}[job.kind]
        return module.run(job, Guest(Path(folder), listen))


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.store = open_store(str(folder / "store"))
        self.events = []

    def scratch(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    @property
    def notes(self):
        return "\n".join(event.message for event in self.events if isinstance(event, Note))

    def dataset(self, data, task="mrpc", for_training=True, options=(), **sampling):
        source = DataSource.parse({"task": task, "data": str(data), **dict(options)})
        pinned, output = pin_data(source, Access(self.folder), self.store, for_training), self.scratch()
        info = write_dataset(*pinned.read(self.scratch()), Sampling(**sampling), output)
        artifact = self.store.publish("dataset", files_in(output), {"info": info.model_dump()})
        return DatasetRef(id=artifact.id, uri=artifact.uri, info=info)

    def source(self, model, trust_remote_code=False):
        if isinstance(model, Path):
            choice = ModelChoice(model=str(model), trust_remote_code=trust_remote_code)
            return pin_model(choice, self.store, self.folder, None)
        return stored_model(model, trust_remote_code)

    def train_job(self, dataset, model, ranks=1, tokens=8192, device="cpu", checkpoint_steps=None, **recipe):
        recipe = Recipe(**{"precision": "fp32", "lr": 1e-3, "batch_size": 8} | recipe)
        source = self.source(model)
        return TrainJob(
            store=self.store.uri,
            key=keys.finetune_key(dataset.id, source, recipe),
            dataset=dataset,
            model=source,
            recipe=recipe,
            hardware=Hardware(device=device, world_size=ranks, micro_batch_tokens=tokens),
            checkpointing=Checkpointing(checkpoint_steps=checkpoint_steps),
        )

    def run(self, job, listen=None):
        alone = job.hardware.world_size == 1 and job.hardware.device == "cpu"
        return self.store.load((run_here if alone else run_engine)(job, listen or self.events.append)["path"])

    def train(self, dataset, model, **options):
        return self.run(self.train_job(dataset, model, **options))

    def evaluate(self, dataset, model, ranks=1, device="cpu", trust_remote_code=False, **scoring):
        source, scoring = self.source(model, trust_remote_code), Scoring(**scoring)
        key, hardware = keys.evaluate_key(dataset.id, source, scoring), Hardware(device=device, world_size=ranks)
        return self.run(
            EvaluateJob(
                store=self.store.uri, key=key, dataset=dataset, model=source, scoring=scoring, hardware=hardware
            )
        )


def history(model):
    return json.loads(Path(model.uri, "training.json").read_text())["history"]


def weights(model):
    from safetensors.torch import load_file

    return load_file(Path(model.uri, "model.safetensors"))


def rows_of(folder, name):
    return pq.read_table(Path(folder, f"{name}.parquet")).to_pylist()
