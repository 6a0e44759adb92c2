"""The engine and the store without Prefect."""

import contextvars
import json
import os
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from prefect_finetune import keys
from prefect_finetune.coordinator.extras import store_rewards
from prefect_finetune.data.models import pin_model, stored_model
from prefect_finetune.data.pinning import Access
from prefect_finetune.data.writing import write_dataset
from prefect_finetune.kinds import kind_of
from prefect_finetune.launch.engine import run_engine
from prefect_finetune.sources import kind_of_model, pin_data, pin_unlabelled
from prefect_finetune.spec.compute import Checkpointing, Sharding
from prefect_finetune.spec.extras import Extras, Replay
from prefect_finetune.spec.jobs import (
    CheckJob,
    Done,
    EvaluateJob,
    Hardware,
    MergeJob,
    Note,
    PredictJob,
    Progress,
    TrainJob,
)
from prefect_finetune.spec.parameters import ModelChoice, Predicting, Recipe, Sampling, Scoring
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import files_in
from tests.support.processes import process_tree
from tests.support.samples import write_rows

_ONE_AT_A_TIME = threading.Lock()


def run_here(job, listen, *_, **__):
    """As `run_engine` for one process, but in this one, which saves importing torch again."""
    from accelerate.state import AcceleratorState

    from prefect_finetune.engine.session import Session

    class Guest(Session):
        def defer_signals(self):
            """The signals are pytest's."""

    # A launcher hears every event in its own context, whichever of the engine's threads sent it.
    context = contextvars.copy_context()

    assert job.hardware.world_size == 1
    with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as folder:
        AcceleratorState._reset_state(reset_partial_state=True)
        module = import_module(f"prefect_finetune.engine.{job.action}")
        result = module.run(job, Guest(Path(folder), lambda event: context.copy().run(listen, event)))
        return Done.of(result).result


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
        return self._published(pin_data(source, Access(self.folder), self.store, for_training), **sampling)

    def of_rows(self, train, validation=None, **options):
        """From lists of rows. Without `validation`, the training rows are scored."""
        folder = self.scratch()
        write_rows(folder / "train.jsonl", train)
        write_rows(folder / "validation.jsonl", validation or train)
        return self.dataset(folder, task=None, options=options)

    def conversations(self, train, validation=None):
        return self.of_rows(train, validation, kind="instruct")

    def unlabelled(self, rows, kind):
        write_rows(file := self.scratch() / "rows.jsonl", rows)
        return self._published(pin_unlabelled(DataSource(data=str(file)), Access(), self.store, kind))

    def _published(self, pinned, **sampling):
        output = self.scratch()
        rows, hold_out = pinned.read(self.scratch())
        info, _ = write_dataset(rows, hold_out, kind_of(rows.schema.task), Sampling(**sampling), output)
        artifact = self.store.publish("dataset", files_in(output), {"info": info.model_dump()})
        return DatasetRef(id=artifact.id, uri=artifact.uri, info=info)

    def source(self, model, trust_remote_code=False):
        if isinstance(model, Path):
            choice = ModelChoice(model=str(model), trust_remote_code=trust_remote_code)
            return pin_model(choice, self.store, self.folder, None)
        return stored_model(model, trust_remote_code)

    def extras(self, options):
        """Take a job's extra inputs out of its options."""
        teacher, rewards, replay = (options.pop(name, None) for name in ("teacher", "rewards", "replay"))
        return Extras(
            teacher=teacher and self.source(teacher),
            rewards=rewards and store_rewards(rewards.split(","), self.folder, self.store),
            replay=replay and Replay(dataset=replay, fraction=options.pop("replay_fraction", 0.25)),
        )

    def train_job(self, dataset, model, ranks=1, tokens=8192, device="cpu", checkpoint_steps=None, **recipe):
        extras = self.extras(recipe)
        sharding = Sharding(**{name: recipe.pop(name) for name in Sharding.model_fields if name in recipe})
        recipe = Recipe(**{"precision": "fp32", "lr": 1e-3, "batch_size": 8} | recipe)
        source = self.source(model)
        return TrainJob(
            store=self.store.uri,
            key=keys.finetune_key(dataset.id, source, recipe, extras),
            extras=extras,
            dataset=dataset,
            model=source,
            recipe=recipe,
            hardware=Hardware(device=device, world_size=ranks, micro_batch_tokens=tokens, sharding=sharding),
            checkpointing=Checkpointing(checkpoint_steps=checkpoint_steps),
        )

    def result(self, job, listen=None):
        hardware = job.hardware
        alone = (hardware.world_size, hardware.device) == (1, "cpu") and not hardware.sharding.strategy.startswith(
            "zero"
        )
        return (run_here if alone else run_engine)(job, listen or self.events.append)

    def run(self, job, listen=None):
        return self.store.load(self.result(job, listen)["path"])

    def check(self, dataset, model, **recipe):
        job = self.train_job(dataset, model).model_copy(
            update={"extras": self.extras(recipe), "recipe": Recipe(**recipe)}
        )
        job = CheckJob(store=self.store.uri, job=job)
        return Workload(**self.result(job))

    def merge(self, model):
        source, folder = self.source(model), self.scratch()
        task = kind_of_model(source, self.store, None).task
        self.result(MergeJob(store=self.store.uri, model=source, task=task, folder=str(folder)))
        return folder

    def predict_job(self, rows, model, ranks=1, tokens=8192, strategy="auto", shard_rows=None, **predicting):
        source, predicting = self.source(model), Predicting(**predicting)
        dataset = self.unlabelled(rows, kind_of_model(source, self.store, None))
        return PredictJob(
            store=self.store.uri,
            key=keys.predict_key(dataset.id, source, predicting),
            dataset=dataset,
            model=source,
            predicting=predicting,
            hardware=Hardware(world_size=ranks, micro_batch_tokens=tokens, sharding=Sharding(strategy=strategy)),
            shard_rows=shard_rows,
        )

    def predict(self, rows, model, **options):
        return rows_of(self.run(self.predict_job(rows, model, **options)).uri, "predictions")

    def first_step(self, dataset, model, packed=True, **options):
        """Return the loop and the loss of one step over all rows. The network keeps its gradients."""
        from accelerate.state import AcceleratorState

        from prefect_finetune.engine import train
        from prefect_finetune.engine.session import Session

        AcceleratorState._reset_state(reset_partial_state=True)
        job = self.train_job(
            dataset, model, **{"batch_size": dataset.info.splits["train"].rows, "dropout": 0} | options
        )
        loop, *_ = train.set_up(job, self.store, session := Session(self.scratch(), self.events.append))
        if packed:
            loop.model.enable_packing(loop.strategy, [loop.train], session)
        return loop, accumulate(loop).item()

    def train(self, dataset, model, **options):
        return self.run(self.train_job(dataset, model, **options))

    def evaluate(self, dataset, model, ranks=1, device="cpu", trust_remote_code=False, strategy="auto", **scoring):
        extras = self.extras(scoring)
        source, scoring = self.source(model, trust_remote_code), Scoring(**scoring)
        key = keys.evaluate_key(dataset.id, source, scoring, extras=extras)
        hardware = Hardware(device=device, world_size=ranks, sharding=Sharding(strategy=strategy))
        return self.run(
            EvaluateJob(
                store=self.store.uri,
                key=key,
                dataset=dataset,
                model=source,
                scoring=scoring,
                extras=extras,
                hardware=hardware,
            )
        )


def accumulate(loop):
    """Leave the first step's gradients in the network, and return its loss."""
    return loop._accumulate(0, loop.model.step(loop.strategy, loop.train, loop.schedule, 0).terms)


def history(model):
    return json.loads(Path(model.uri, "training.json").read_text())["history"]


def weights(model):
    from safetensors.torch import load_file

    (file,) = Path(model.uri).glob("*model.safetensors")
    return load_file(file)


def rows_of(folder, name):
    return pq.read_table(Path(folder, f"{name}.parquet")).to_pylist()


def assert_same_steps(model, expected, tolerance=1e-4):
    for name in ("loss", "grad_norm"):
        found = [step[name] for step in history(model)["steps"]]
        assert found == pytest.approx([step[name] for step in expected], rel=tolerance, abs=tolerance), name


def assert_same_gradients(ours, loss, theirs, expected):
    """`expected` is the loss of `theirs`, before its backward pass."""
    import torch

    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    own, other = (
        {n: each.grad for n, each in net.named_parameters() if each.grad is not None} for net in (ours, theirs)
    )
    assert max(each.abs().max() for each in own.values()) > 1e-2
    torch.testing.assert_close(own, other, atol=1e-5, rtol=1e-3)


def is_rank(process):
    with suppress(psutil.NoSuchProcess):  # or it has ended, and is not yet reaped
        return process.cmdline()[2:4] == ["-m", "prefect_finetune.engine"]
    return False


def signal_ranks_at(done, number, saved=None):
    """A listener that signals the engine's ranks once they report this much progress, and that checkpoint as stored."""
    awaited = {done, saved and f"Saved a checkpoint at step {saved}"} - {None}

    def listen(event):
        news = event.done if isinstance(event, Progress) else getattr(event, "message", "").partition(".")[0]
        last = awaited == {news}
        awaited.discard(news)
        if last:
            for process in process_tree(os.getpid()):
                with suppress(psutil.NoSuchProcess):
                    if is_rank(process):
                        process.send_signal(number)

    return listen


def needs_gpus(count):
    import torch

    enough = torch.cuda.device_count() >= count
    return [pytest.mark.gpu, pytest.mark.skipif(not enough, reason=f"needs {count} CUDA device(s)")]
